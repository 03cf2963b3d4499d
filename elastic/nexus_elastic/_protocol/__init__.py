"""Membership, steps, joins and leaves, as one state machine with no I/O and no clock.

    machine.py     The machine. Everything that changes its state is in that file
    words.py       What goes into it, and what comes out
    proposal.py    What the members agree on, as a pure function of what each of them reports
    agreement.py   Paxos for one epoch, and the argument that it chooses at most one value

Theory of operation
-------------------

**Epochs.** A world goes through numbered epochs. Each has one list of members, in order of
seniority, and ends when they agree on the next list. Nothing else changes who is a member.

**Steps.** A step is an *attempt* at the program's function, and then a *vote*: a barrier, which a
member enters once it has its result. A member on which the vote passes knows that all have their
results, so it commits. While nothing goes wrong that is all, and no message of this package is
sent.

**Trouble ends the epoch.** A member that meets any trouble *takes part* in the agreement: it
cancels its attempt, reports its status, and commits nothing more by itself. If any report says that
the vote has passed, then every member had cast it, and the next epoch begins with the step
committed on all. If none says so, then it has passed on no survivor, and all make a new attempt. So
a step is all or nothing.

**A loss is a suspicion, or an exit.** A connection that closes or falls silent proves nothing: the
process may be well, and may suspect this one in turn. So those who go on must be a majority, or
half with the most senior member. They need not wait to learn more. Fewer may go on only if all the
rest have *exited*, which takes two facts from the dead process's own host: that it has ended, and
that it had not given this member up before. Without the second, it might have gone on with others
and then died, and this member would continue a history that has been continued already. Therefore a
member always leaves a *notice* with its own host before it acts on a suspicion.

**Exceptions.** A call that an exception ends on one member must fail on all, or their later calls
would pair up wrongly. Each member counts the calls that it has *abandoned*. The highest count is
agreed, and a member whose count is lower fails one call for each that it lacks. The member that
raised keeps quiet at first. If the exception ends its block, it has simply failed, and the others
run the step again. It takes part once its program is seen to go on, or after a time.

**Stuck members.** A member that has waited for the whole timeout reports for whom. Each member also
reports what its own program is doing. Those who were waited for, and are themselves waiting for
nobody, are voted out. If all are waiting for each other, the program is at fault and the call
fails.

**Joins and leaves** are not urgent. A vote carries one bit, which says that some member has news of
one. All members therefore learn of it in the same vote, and agree on it at the start of their next
call, when the program's state is up to date. Before that they *call the roll*, which is a vote with
no step. It shows that all are in the same call, and that earlier joiners have their state.

**Two views.** The agreed epoch may move on at any time. The program's communicator changes only
when the machine tells it to *adopt* the latest epoch, which is always within a call.

How it is driven
----------------

The network, the clock and the program each call methods of `Machine`. What must be done at once
appears in its `outbox`. The program's task, while it is in a call, asks `next_order` what to do,
does it, and asks again. `tests/elastic/explorer.py` does both for small groups, in every order.
"""
