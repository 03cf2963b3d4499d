import msgspec
from hypothesis import given
from hypothesis import strategies as st

from nexus_elastic._protocol.proposal import Activity, Counts, Limits, Proposal, Status, propose


def status(counts=(), *, max_size=8, leavers=(), applicants=(), **flags):
    return Status(
        Counts(*counts),
        Limits(1, max_size),
        leavers=frozenset(leavers),
        applicants=tuple((id_, ticket(id_)) for id_ in applicants),
        **flags,
    )


def decide(statuses):
    return propose(tuple(statuses), statuses)


def ticket(id_):
    return str(id_).encode()


def test_survivors_keep_their_order_and_joiners_come_last():
    proposal = decide({7: status(applicants=[9]), 2: status(applicants=[1, 9])})
    assert proposal.members == (7, 2, 9, 1)
    assert proposal.tickets == ((9, b"9"), (1, b"1"))
    assert proposal.info.stateless == {9, 1}
    assert not proposal.info.unsettled


def test_a_vote_that_has_passed_anywhere_has_passed():
    assert decide({0: status((4, False), voted=True), 1: status((5, True))}).info.counts == Counts(
        5, True
    )


def test_that_holds_if_it_has_passed_only_on_a_member_that_has_ended():
    proposal = decide({0: status((4,), voted=True), 1: status((5,), done=True)})
    assert (proposal.members, proposal.info.left, proposal.info.counts) == ((0,), {1}, Counts(5))


def test_a_member_that_has_given_up_that_vote_is_voted_out():
    proposal = decide({0: status((4, False, 1)), 1: status((5,))})
    assert (proposal.members, proposal.info.left, proposal.info.behind) == ((1,), set(), {0})


def test_a_call_that_one_has_abandoned_is_abandoned_by_all():
    assert decide({0: status((4, False, 1)), 1: status((4, False, 2))}).info.counts.abandoned == 2


def test_unless_it_was_committed_or_that_member_has_ended():
    for quitter in (status((3, False, 1)), status((4, False, 1), done=True)):
        assert decide({0: status((4,)), 1: quitter}).info.counts == Counts(4)


def test_joins_and_leaves_wait_until_all_are_at_the_same_admitting_call():
    for laggard in (status((0, False, 1), admitting=False), status()):
        proposal = decide({0: status((0, False, 1), leavers=[1], applicants=[5]), 1: laggard})
        assert proposal.members == (0, 1)
        assert proposal.info.unsettled


def test_no_more_join_at_once_than_there_are():
    proposal = decide({0: status(applicants=[5, 6, 7])})
    assert proposal.members == (0, 5)
    assert proposal.info.unsettled


def test_a_full_world_is_settled_and_a_leaver_makes_room():
    full = decide({0: status(max_size=2, applicants=[5]), 1: status()})
    assert (full.members, full.info.unsettled) == ((0, 1), False)
    assert decide({0: status(max_size=2, applicants=[5]), 1: status(leavers=[1])}).members == (0, 5)


def test_the_last_holder_of_the_state_stays_until_it_has_handed_it_on():
    assert decide({0: status(leavers=[0], applicants=[5])}).members == (0, 5)
    assert decide({0: status(leavers=[0]), 5: status(has_state=False)}).members == (0, 5)
    assert decide({0: status(leavers=[0]), 5: status()}).members == (5,)


def test_all_may_leave_if_nobody_needs_the_state():
    proposal = decide({0: status(leavers=[0, 1]), 1: status()})
    assert (proposal.members, proposal.info.left) == ((), {0, 1})


def test_an_aborted_attempt_fails_the_call_unless_the_members_change():
    statuses = {0: status(aborted=True), 1: status()}
    assert propose((0, 1), statuses).info.counts.abandoned == 1
    assert propose((0, 1, 2), statuses).info.counts.abandoned == 0


def test_of_those_who_were_waited_for_only_the_absent_are_voted_out():
    statuses = {id_: status(activity=activity) for id_, activity in enumerate(Activity)}
    statuses[3] = status(activity=Activity.ABSENT)
    statuses[4] = status(activity=Activity.BLOCKED, missing=frozenset([0, 1, 2]))
    proposal = decide(statuses)
    assert (proposal.members, proposal.info.stuck, proposal.info.left) == ((0, 2, 3, 4), {1}, set())
    assert proposal.info.counts == Counts()


def test_the_only_holder_of_the_state_is_not_voted_out_for_being_late():
    waiting = status(has_state=False, activity=Activity.BLOCKED, missing=frozenset([0]))
    assert decide({0: status(activity=Activity.ABSENT), 1: waiting}).members == (0, 1)


def test_members_that_all_wait_for_each_other_fail_the_call_and_one_that_has_come_does_not():
    waiting = status(activity=Activity.BLOCKED, missing=frozenset([1]))
    info = decide({0: waiting, 1: status(activity=Activity.BLOCKED)}).info
    assert (info.deadlocked, info.counts.abandoned) == (True, 1)
    info = decide({0: waiting, 1: status(activity=Activity.READY)}).info
    assert (info.deadlocked, info.counts.abandoned) == (False, 0)


def present(statuses):
    behind = decide(statuses).info.behind
    return {id_: each for id_, each in statuses.items() if not (each.done or id_ in behind)}


@st.composite
def elections(draw):
    voters = draw(st.lists(st.integers(0, 6), min_size=1, max_size=5, unique=True))
    each = st.builds(
        status,
        st.tuples(st.integers(3, 4), st.just(False), st.sampled_from([0, 0, 0, 1])),
        max_size=st.just(len(voters) + draw(st.integers(0, 4))),
        leavers=st.sets(st.integers(0, 6), max_size=3),
        applicants=st.lists(st.integers(10, 16), max_size=4, unique=True),
        has_state=st.sampled_from([True, True, False]),
        voted=st.sampled_from([True, True, False]),
        admitting=st.sampled_from([True] * 7 + [False]),
        done=st.sampled_from([False] * 5 + [True]),
    )
    return {voter: draw(each) for voter in voters}


@given(elections())
def test_every_voter_stays_unless_it_is_behind_or_is_to_leave(statuses):
    proposal = decide(statuses)
    staying = [id_ for id_ in statuses if id_ not in proposal.info.left | proposal.info.behind]
    assert list(proposal.members) == staying + [id_ for id_, _ in proposal.tickets]
    for id_, each in statuses.items():
        if id_ in proposal.info.behind:
            assert each.counts.committed < proposal.info.counts.committed and not each.voted
            continue
        may_go = each.done or any(id_ in other.leavers for other in statuses.values())
        assert (id_ in staying and not each.done) or (id_ in proposal.info.left and may_go)
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(proposal), type=Proposal) == proposal


@given(elections())
def test_joiners_fit_and_have_a_giver_and_cannot_outvote_the_rest(statuses):
    proposal = decide(statuses)
    joiners = dict(proposal.tickets)
    holders = {id_ for id_ in proposal.members if id_ in statuses and statuses[id_].has_state}
    assert proposal.info.stateless == set(proposal.members) - holders
    assert 2 * len(joiners) <= len(set(proposal.members)) == len(proposal.members)
    assert len(proposal.members) <= proposal.info.limits.max_size
    assert all(each == ticket(id_) for id_, each in joiners.items())
    if proposal.members and any(each.has_state for each in present(statuses).values()):
        assert holders
    assert 2 * len(holders) >= len(proposal.members) or not joiners


@given(elections())
def test_nobody_joins_or_leaves_on_request_while_any_member_is_not_admitting(statuses):
    if not all(each.admitting for each in present(statuses).values()):
        assert decide(statuses).members == tuple(present(statuses))


@given(elections())
def test_no_commit_is_lost_or_made_up(statuses):
    committed = decide(statuses).info.counts.committed
    assert committed == max(each.counts.committed for each in statuses.values())
    assert all(
        each.voted or each.counts.committed == committed for each in present(statuses).values()
    )


@given(elections())
def test_an_unsettled_proposal_is_followed_by_a_change_and_a_settled_one_is_not(statuses):
    """Or else the members would agree again for ever, or leave a joiner waiting."""
    first = decide(statuses)
    leavers = {id_ for each in statuses.values() for id_ in each.leavers}
    applicants = {id_: None for each in statuses.values() for id_, _ in each.applicants}
    again = {
        id_: status(
            max_size=first.info.limits.max_size,
            leavers=leavers,
            applicants=[each for each in applicants if each not in first.members],
            has_state=not first.info.stateless.issuperset(first.members),
        )
        for id_ in first.members
    }
    if again:
        assert (decide(again).members != first.members) == first.info.unsettled
