"""Every run of the agreement in small groups. `explorer` says what is modelled.

A larger bound, which takes some minutes:  python tests/elastic/explorer.py 4 suspicion crash
"""

import pytest
from nexus_elastic._agreement import Agreement, Report

from .explorer import Hang, Model, SplitBrain

A, B, C, D = range(4)


def explore(size, faults, **options):
    model = Model(size, **options)
    return model.explore(model.start(*faults.split()))


@pytest.mark.parametrize(
    ("size", "asked", "faults"),
    [
        (2, True, "crash power suspicion suspicion link"),
        (3, True, "suspicion crash crash"),
        (3, True, "suspicion suspicion"),
        (3, True, "power crash"),
        (3, False, "partition crash crash"),
        (3, False, "suspicion suspicion power crash"),
        (4, False, "power"),
    ],
)
def test_no_epoch_has_two_memberships_and_every_run_ends(size, asked, faults):
    assert len({each.survivors for each in explore(size, faults, asked=asked)}) > size


def test_a_joiner_is_admitted_by_all_or_by_none():
    outcomes = explore(2, "suspicion crash", joiners=(C,), asked=True)
    assert {(A, B, C), (A, C), (B, C)} <= {each.survivors for each in outcomes}


@pytest.mark.parametrize(("size", "asked"), [(2, True), (3, True), (4, False)])
def test_the_last_survivor_of_any_crashes_goes_on(size, asked):
    outcomes = explore(size, "crash " * (size - 1), asked=asked)
    assert {end for each in outcomes for end in each.ends} == {None, "crash"}
    assert {(member,) for member in range(size)} <= {each.survivors for each in outcomes}


@pytest.mark.parametrize(("size", "asked"), [(2, True), (3, True), (4, False)])
def test_a_broken_link_costs_only_its_junior_end(size, asked):
    outcomes = explore(size, "link", asked=asked)
    assert len(outcomes) == 1 + size * (size - 1) // 2
    for outcome in outcomes:
        juniors = {max(pair) for pair in outcome.broken}
        assert set(outcome.survivors) == set(range(size)) - juniors


@pytest.mark.parametrize(("size", "asked"), [(3, True), (4, False)])
def test_a_false_suspicion_costs_one_member_and_never_the_most_senior(size, asked):
    for outcome in explore(size, "suspicion", asked=asked):
        assert len(outcome.survivors) >= size - 1
        assert A in outcome.survivors


def test_the_larger_side_of_a_partition_goes_on():
    assert {each.survivors for each in explore(3, "partition")} == {
        (A, B, C),
        (A, B),
        (A, C),
        (B, C),
    }


def wake_c_after_the_others_have_gone_on_and_crashed(model):
    def without_c(state):
        while move := next((move for move in model.moves(state) if move[0] != C), None):
            state = model.apply(state, *move)
        return state

    state = without_c(model.apply(model.start(), A, model.number("lose", C, False)))
    assert state.history == {(1, (A, B, D))}
    for member in (A, B):
        state = model.apply(state, member, model.number("stop", "crash"))
    return model.explore(state)


def test_a_member_that_wakes_late_does_not_take_later_exits_as_leave_to_go_on():
    outcomes = wake_c_after_the_others_have_gone_on_and_crashed(Model(3, joiners=(D,)))
    assert {each.survivors for each in outcomes} == {(D,)}
    assert {each.ends[C] for each in outcomes} == {"no quorum", "voted out"}  # D may tell it.


# The check can fail


def test_without_the_notice_the_late_member_founds_a_second_world():
    with pytest.raises(SplitBrain, match=r"epoch 1 is both \(0, 1, 3\) and \(2, 3\)"):
        wake_c_after_the_others_have_gone_on_and_crashed(Model(3, joiners=(D,), notices=False))


def test_without_the_notice_an_accused_member_waits_for_ever():
    with pytest.raises(Hang):
        explore(2, "suspicion", notices=False)


class AThirdWillDo(Agreement):
    def has_quorum(self):
        return super().has_quorum() or 3 * len(self.voters) >= len(self.members)


class AnyHalfWillDo(Agreement):
    def has_quorum(self):
        return super().has_quorum() or 2 * len(self.voters) == len(self.members)


class OneExitWillDo(Agreement):
    def has_quorum(self):
        return super().has_quorum() or bool(self.exited)


class ForgetsWhatWasAccepted(Agreement):
    def _propose(self, reports):
        blank = {
            voter: Report(each.suspects, each.exited, each.status, None)
            for voter, each in reports.items()
        }
        super()._propose(blank)


@pytest.mark.parametrize(
    ("machine", "size", "faults"),
    [
        (AThirdWillDo, 3, "suspicion"),
        (AnyHalfWillDo, 2, "suspicion"),
        (OneExitWillDo, 3, "suspicion crash"),
        (ForgetsWhatWasAccepted, 3, "crash crash"),
    ],
)
def test_a_weaker_rule_splits_the_brain(machine, size, faults):
    explore(size, faults)
    with pytest.raises(SplitBrain):
        explore(size, faults, machine=machine)


class BelievesOnlyItself(Agreement):
    def _accused(self):
        return set()


def test_a_member_that_believes_no_accusation_hangs():
    with pytest.raises(Hang):
        explore(3, "link", machine=BelievesOnlyItself)
