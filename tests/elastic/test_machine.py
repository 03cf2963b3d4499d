"""The runs of the real machine in small groups. `explorer` says what is modelled, and runs more."""

import pytest

from nexus_elastic._protocol import machine
from nexus_elastic._protocol.agreement import Agreement, Report
from nexus_elastic._protocol.machine import Machine
from nexus_elastic._protocol.words import Evidence
from support.marks import exhaustive

from .explorer import Hang, Model, SplitBrain, WrongStep
from .process import FAILED

A, B, C, D = range(4)


def explore(size, faults, delays=None, **options):
    model = Model(size, **options)
    return model.explore(model.start(*faults.split()), delays)


def walk(size, faults, walks, **options):
    model = Model(size, **options)
    return {model.walk(model.start(*faults.split()), seed) for seed in range(walks)}


def finishers(outcomes):
    return {each.finishers for each in outcomes}


@pytest.mark.parametrize(
    ("size", "faults", "delays", "options"),
    [
        (2, "close catch crash", None, {}),
        (2, "cancel haste", None, {"steps": 2}),
        (2, "wait stuck", None, {"steps": 2}),
        (2, "leave crash", 0, {"steps": 2, "joiners": 1, "manual": True}),
        (3, "close cancel", 0, {"hosts": "aab"}),
        (3, "partition crash", 0, {}),
        (3, "catch crash", 0, {"stale": 2}),
        (4, "close crash", 0, {}),
        pytest.param(3, "crash", None, {}, marks=pytest.mark.exhaustive),
        pytest.param(4, "close crash catch", 0, {}, marks=pytest.mark.exhaustive),
    ],
)
def test_no_epoch_has_two_memberships_no_step_two_outcomes_and_every_run_ends(
    size, faults, delays, options
):
    assert len(finishers(explore(size, faults, delays, **options))) > size


@pytest.mark.parametrize("walks", [60, exhaustive(600)])
@pytest.mark.parametrize(
    ("faults", "options"),
    [
        ("close crash cancel catch", {}),
        ("close crash crash suspicion haste", {"hosts": "aabb", "relayed": True}),
        ("partition raise wait stuck", {"manual": True}),
        ("leave power cancel close", {"joiners": 1, "steps": 3}),
    ],
)
def test_nor_do_they_in_random_runs_of_four_with_mixed_faults(faults, options, walks):
    assert len(finishers(walk(4, faults, walks, **{"steps": 2} | options))) > 4


def test_the_last_survivor_of_any_proved_exits_goes_on():
    outcomes = explore(3, "crash crash", 0)
    assert {end for each in outcomes for end in each.ends} == {"finished", "crash"}
    assert {(A,), (B,), (C,)} <= finishers(outcomes)


def test_without_a_launcher_only_a_member_on_the_same_host_has_proof():
    def ends_of_b(hosts):
        return {each.ends[B] for each in explore(2, "crash", hosts=hosts)}

    assert ends_of_b("aa") == {"finished", "crash"}
    assert ends_of_b("ab") == {"finished", "crash", "outnumbered"}


@pytest.mark.parametrize(("size", "delays"), [(2, None), (3, 1), (4, 0)])
def test_a_closed_connection_costs_only_its_junior_end(size, delays):
    outcomes = explore(size, "close", delays, steps=2)
    for outcome in outcomes:
        assert set(outcome.finishers) >= set(range(size)) - {max(pair) for pair in outcome.broken}
    assert len(finishers(outcomes)) == size


def test_the_larger_side_of_a_partition_goes_on():
    assert finishers(explore(3, "partition", 0, steps=2)) == {(A, B, C), (A, B), (A, C), (B, C)}


@pytest.mark.parametrize("fault", ["catch", "wait"])
def test_a_caught_exception_fails_one_step_and_costs_no_member(fault):
    outcomes = explore(3, fault, 1, steps=2)
    assert finishers(outcomes) == {(A, B, C)}
    assert (FAILED, (A, B, C)) in {each.history for each in outcomes}


def test_a_stuck_member_is_voted_out_and_no_other():
    outcomes = explore(3, "stuck", 1)
    assert {each.ends.count("voted_out") + len(each.finishers) for each in outcomes} == {3}
    assert finishers(outcomes) == {(A, B, C), (A, B), (A, C), (B, C)}


# The check can fail


class TakesAClosedConnectionForAnExit(Machine):
    def on_loss(self, member, evidence):
        super().on_loss(member, Evidence.EXIT)


def test_if_a_closed_connection_proved_a_death_the_brain_would_split():
    with pytest.raises(SplitBrain, match="epoch 1 is both"):
        explore(2, "close", machine=TakesAClosedConnectionForAnExit)


def test_so_it_would_if_an_exit_counted_for_those_whom_the_dead_had_given_up():
    explore(2, "close crash")
    with pytest.raises(SplitBrain):
        explore(2, "close crash", notices=False)


class KeepsQuietUntilItsNextCall(Machine):
    def on_going_on(self):
        pass


def test_if_a_member_that_has_raised_kept_quiet_until_its_next_call_the_wait_would_not_end():
    with pytest.raises(Hang):
        explore(2, "wait", machine=KeepsQuietUntilItsNextCall)


class CommitsAfterItHasReported(Machine):
    def on_passed(self, news):
        self.attempt.interrupted = False
        super().on_passed(news)


def test_if_a_member_committed_after_its_report_the_survivors_would_differ():
    with pytest.raises((WrongStep, Hang)):
        walk(3, "crash", 2000, steps=2, machine=CommitsAfterItHasReported)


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


class BelievesOnlyItself(Agreement):
    def _accused(self):
        return set()


@pytest.mark.parametrize(
    ("agreement", "size", "faults", "violation"),
    [
        (AnyHalfWillDo, 2, "close", SplitBrain),
        (OneExitWillDo, 3, "close crash", SplitBrain),
        (ForgetsWhatWasAccepted, 3, "crash crash", SplitBrain),
        (BelievesOnlyItself, 3, "close", Hang),
    ],
)
def test_a_weaker_agreement_is_found_out(monkeypatch, agreement, size, faults, violation):
    monkeypatch.setattr(machine, "Agreement", agreement)
    with pytest.raises(violation):
        explore(size, faults, 1)
