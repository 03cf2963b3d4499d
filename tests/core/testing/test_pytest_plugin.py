import re
import shlex

import pytest
import trio

from support.processes import finish
from support.simulated import simulate, sums


@pytest.fixture
def run(pytester):
    """Runs pytest on some tests, and returns its result and the ids of those that passed."""
    pytester.makeini("[pytest]\ntrio_mode = true\naddopts = --strict-markers -Werror")

    def run(source, *arguments):
        pytester.makepyfile(test_it=f"import pytest\nfrom support.simulated import sums\n{source}")
        result = pytester.runpytest("-v", "-p", "no:hypothesispytest", *arguments)
        return result, re.findall(r"::(\S+) PASSED", result.stdout.str())

    return run


SOME_TESTS = """
async def test_plain(sim, sim_seed):
    assert sim.seed == sim_seed

@pytest.mark.sim_seeds(2)
async def test_count(sim, request):
    assert f"[seed{sim.seed}]" in request.node.name

@pytest.mark.sim_seeds([41, 7])
def test_list(sim_seed):
    pass

def test_other():
    pass
"""


def test_the_marker_gives_the_seeds(run):
    assert run(SOME_TESTS)[1] == [
        "test_plain[seed0]",
        *["test_count[seed0]", "test_count[seed1]", "test_list[seed41]", "test_list[seed7]"],
        "test_other",
    ]


@pytest.mark.parametrize(
    ("option", "seeds"),
    [("--sim-seed=0", [0]), ("--sim-seeds=3", [0, 1, 2]), ("--sim-seeds=8:10", [8, 9])],
)
def test_an_option_beats_the_marker(run, option, seeds):
    names = [f"test_{name}[seed{seed}]" for name in ("plain", "count", "list") for seed in seeds]
    assert run(SOME_TESTS, option)[1] == [*names, "test_other"]


def test_a_marker_on_a_module_sweeps_only_its_simulations(run):
    source = "pytestmark = pytest.mark.sim_seeds(2)\ndef test_a(sim_seed): ...\ndef test_b(): ..."
    assert run(source)[1] == ["test_a[seed0]", "test_a[seed1]", "test_b"]


def test_a_failure_prints_a_command_that_replays_it(run):
    source = """
@pytest.mark.parametrize("word", ["a b"])
async def test_it(sim, word, autojump_clock):
    await sim.run(2, sums)
    assert sim.seed != 12, f"digest {sim.digest}"
"""
    first, _ = run(source, "--sim-seeds=11:14")
    first.assert_outcomes(passed=2, failed=1)
    (command,) = re.findall(r"^seed 12 failed. Replay: pytest (.*)$", first.stdout.str(), re.M)
    again, _ = run(source, *shlex.split(command))
    again.assert_outcomes(failed=1)
    digest = trio.run(lambda: simulate(2, sums, seed=12))[0].digest
    assert all(f"digest {digest}" in each.stdout.str() for each in (first, again))


def test_a_project_may_use_the_fixtures_names_for_its_own(run):
    source = """
@pytest.fixture
def sim():
    return "mine"

@pytest.mark.parametrize("sim_seed", [5])
def test_it(sim, sim_seed):
    assert (sim, sim_seed) == ("mine", 5)
"""
    assert run(source, "--sim-seeds=3")[1] == ["test_it[5]"]


@pytest.mark.parametrize("arguments", ["", "0", "[]", "'12'", "1.5", "True", "1, 2"])
def test_a_wrong_marker_is_refused(run, arguments):
    result, _ = run(f"@pytest.mark.sim_seeds({arguments})\ndef test_it(sim_seed): ...")
    result.assert_outcomes(errors=1)
    result.stdout.fnmatch_lines(["*test_it has a wrong sim_seeds marker: it takes a count*"])


def test_a_marker_that_would_do_nothing_is_refused(run):
    result, _ = run("@pytest.mark.sim_seeds(5)\ndef test_it(): ...")
    result.stdout.fnmatch_lines(["*uses neither the sim nor the sim_seed fixture"])


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ("--sim-seed=x", "invalid int"),
        ("--sim-seeds=0", "expected a count"),
        ("--sim-seeds=5:2", "expected a count"),
        ("--sim-seeds=many", "expected a count"),
        ("--sim-seed=1 --sim-seeds=2", "not both"),
    ],
)
def test_a_wrong_option_is_refused(run, options, text):
    result, _ = run("", *options.split())
    assert result.ret == pytest.ExitCode.USAGE_ERROR and text in result.stderr.str()


def test_the_plugin_imports_nothing_heavy(processes):
    code = (
        "import sys, pytest; before = set(sys.modules); import nexus_trio._pytest_plugin; "
        "print(*sorted(set(sys.modules) - before))"
    )
    assert finish(processes.start("-c", code, fresh=True)).stdout.split() == [
        "nexus_trio",
        "nexus_trio._arguments",
        "nexus_trio._pytest_plugin",
    ]
