"""A script's own loop ends on the weights of one plain process, whatever befalls its ranks."""

import random
import signal

import pytest

from support import KEY
from support.torch_loops import WIDE, Job, check_against, plainly

KILLED = -signal.SIGKILL
MOMENTS = ["forward", "backward", "clipping", "stepped", "end", "epilogue"]
FEATURES = {
    "order": ["generator", "global", "distributed", "weighted", "own", "sequential", "stream"],
    "width": [8, WIDE],
    "workers": [0, 0, 2],
    "drop_last": [False, False, True],
    "schedule": ["cycle", "lambda", "epoch"],
    "model": ["plain", "unused", "shared"],
    "ema": [False, True],
    "scaler": [False, True],
    "tokens": [False, True],
}
SEEDS = [*range(5), *(pytest.param(n, marks=pytest.mark.exhaustive) for n in range(5, 15))]


def draw_case(dice):
    return {name: dice.choice(values) for name, values in FEATURES.items()}


def draw_death(dice, rank, step):
    """Half of them fall some milliseconds after a moment, and so anywhere."""
    return [rank, step, dice.choice(MOMENTS), dice.choice(["SIGKILL", dice.uniform(0, 0.01)])]


@pytest.mark.parametrize("width", [8, WIDE])
def test_three_ranks_make_every_update_once(processes, free_address, width):
    job = Job(processes, free_address, 3, width=width, ema=True)
    results = job.finish([0, 0, 0])
    check_against(plainly(width=width, ema=True), *results)
    assert [each["updates"] for each in results] == [list(range(15))] * 3
    assert [each.stderr for each in job.ends] == [""] * 3


def lose_two_and_gain_one(processes, address, case, deaths):
    """The last rank cannot go on alone, and so the joiner always comes in time."""
    job = Job(processes, address, 3, **case, events=deaths, options={"min_size": 2})
    for rank, *_ in deaths:
        job.ranks[rank].wait()
    job.add()
    dead = [rank for rank, *_ in deaths]
    survivor, joiner = job.finish([KILLED if rank in dead else 0 for rank in range(4)])
    check_against(plainly(**case), survivor, joiner)
    assert survivor["updates"] == list(range(len(survivor["updates"])))
    assert joiner["updates"] and survivor["updates"][-len(joiner["updates"]) :] == joiner["updates"]
    assert "Warning" not in "".join(each.stderr for each in job.ends)


def test_two_of_three_ranks_die_inside_backward_and_one_joins(processes, free_address):
    deaths = [[2, 3, "backward", "SIGKILL"], [1, 7, "backward", "SIGKILL"]]
    lose_two_and_gain_one(processes, free_address, {"width": WIDE, "workers": 2}, deaths)


@pytest.mark.parametrize("seed", SEEDS)
def test_any_script_loses_two_ranks_at_any_moment_and_gains_one(processes, free_address, seed):
    dice = random.Random(seed)
    deaths = [draw_death(dice, 2, dice.randrange(4)), draw_death(dice, 1, dice.randrange(5, 8))]
    lose_two_and_gain_one(processes, free_address, draw_case(dice) | {"epochs": 5}, deaths)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_killed_job_goes_on_with_another_number_of_ranks(processes, free_address, seed):
    dice = random.Random(100 + seed)
    case = {"workers": 2} if seed == 0 else draw_case(dice)
    case |= {"epochs": 5, "options": {"save_path": "saved", "save_every": dice.choice([1, 3])}}
    step = dice.randrange(7, 11)
    deaths = [draw_death(dice, rank, step) for rank in range(3)]
    Job(processes, free_address, 3, **case, events=deaths).finish([KILLED] * 3)
    size = dice.choice([1, 2, 4])
    results = Job(processes, free_address, size, **case).finish([0] * size)
    check_against(plainly(**case), *results)
    assert results[0]["updates"][0] > 0


def test_rank_0_dies_on_another_host(processes, hosts):
    a, b = hosts.add(2)
    case = {"width": WIDE, "order": "distributed"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NEXUS_TRIO_KEY", KEY)
        places, death = [a.under, b.under, b.under], [0, 6, "backward", "SIGKILL"]
        job = Job(processes, f"{a.address}:29400", 3, places, **case, events=[death])
    check_against(plainly(**case), *job.finish([KILLED, 0, 0]))


@pytest.mark.parametrize("moment", MOMENTS)
def test_one_rank_leaves_by_an_error_that_it_catches_or_not(processes, free_address, moment):
    first = "catch" if moment in MOMENTS[:3] else "exit"  # Later, to catch it is as to `break`.
    events = [[1, 3, moment, first], [2, 7, moment, "raise"]]
    results = Job(processes, free_address, 3, width=WIDE, events=events).finish([0, 0, 1])
    check_against(plainly(width=WIDE), *results)
    assert [each["size"] for each in results] == [1]


@pytest.mark.parametrize(
    ("moment", "action", "code"),
    [
        *((moment, "SIGTERM", 128 + signal.SIGTERM) for moment in MOMENTS),
        ("stepped", "SIGINT", -signal.SIGINT),
        ("clipping", "raise", 1),
        ("epilogue", "raise", 1),
        ("end", "stop", 0),
    ],
)
def test_a_run_that_is_cut_short_saves_all_its_updates(
    processes, free_address, moment, action, code
):
    case = {"ema": True, "schedule": "epoch", "options": {"save_path": "saved", "save_every": 99}}
    events = [[rank, 7, moment, action] for rank in range(2)]
    Job(processes, free_address, 2, **case, batch=12, events=events).finish([code] * 2)
    (result,) = Job(processes, free_address, 1, **case, batch=12).finish([0])
    check_against(plainly(**case), result)
    first = {"forward": [7], "backward": [7], "epilogue": [9, 10]}.get(moment, [7, 8])
    assert result["updates"][0] in first


def test_a_batch_that_one_rank_skips_is_left_out_of_the_update(processes, free_address):
    """Of the samples in their own order, it is those from 8 to 15."""
    from support import torch_loops

    case = {"order": "sequential", "samples": 24, "width": WIDE, "epochs": 5}
    results = Job(processes, free_address, 3, **case, skip=9).finish([0, 0, 0])
    with pytest.MonkeyPatch.context() as patch:
        kept = torch_loops.data.Subset(torch_loops.Rows(24), [*range(8), *range(16, 24)])
        patch.setattr(torch_loops, "Rows", lambda _: kept)
        check_against(plainly(**case), *results)


def test_a_joiner_with_other_epochs_is_refused_alone(processes, free_address):
    death = [1, 2, "end", "SIGKILL"]
    job = Job(processes, free_address, 2, batch=12, events=[death], options={"min_size": 2})
    job.ranks[1].wait()
    job.add(epochs=4)
    job.ranks[2].wait()
    job.add()
    check_against(plainly(), *job.finish([0, KILLED, 1, 0]))
    assert "the number of epochs is 4 here, but 3 in the running job" in job.ends[2].stderr
