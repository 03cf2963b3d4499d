"""The `sim` fixture, and sweeps over seeds.

pytest loads this for every project in the environment, so it imports nothing heavy.
"""

import argparse
import os
import re
import shlex
from collections.abc import AsyncIterator, Generator, Iterable, Sequence
from typing import TYPE_CHECKING

import pytest

from ._arguments import integer

if TYPE_CHECKING:
    from .testing import Simulation

# It has a name of its own, so that a project may use `sim` or `sim_seed` for other things.
_PARAMETER = "_nexus_trio_seed"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("nexus-trio", "simulations (nexus-trio)")
    group.addoption("--sim-seed", type=int, metavar="SEED", help="simulate with this seed only")
    group.addoption(
        "--sim-seeds",
        type=_parse_range,
        metavar="[START:]STOP",
        help="simulate with each of these seeds, whatever the tests' markers say",
    )


def _parse_range(text: str) -> range:
    match = re.fullmatch("(?:([0-9]+):)?([0-9]+)", text)
    if match is None or not (seeds := range(int(match[1] or 0), int(match[2]))):
        raise argparse.ArgumentTypeError(
            f"expected a count such as 1000, or a range such as 1000:2000, not {text!r}"
        )
    return seeds


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "sim_seeds(seeds): run a simulation with each seed. Give a count or a list"
    )
    if config.option.sim_seed is not None and config.option.sim_seeds is not None:
        raise pytest.UsageError("give --sim-seed or --sim-seeds, not both")


@pytest.fixture
def sim_seed(_nexus_trio_seed: int) -> int:
    """This run's seed, for random faults or for a call of `open_simulation`."""
    return _nexus_trio_seed


@pytest.fixture
async def sim(_nexus_trio_seed: int) -> AsyncIterator["Simulation"]:
    """An open `nexus_trio.testing.Simulation` with this run's seed. It needs pytest-trio."""
    from .testing import open_simulation

    async with open_simulation(_nexus_trio_seed) as simulation:
        yield simulation


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    test, options = metafunc.definition, metafunc.config.option
    if _PARAMETER not in metafunc.fixturenames:
        if any(marker.name == "sim_seeds" for marker in test.own_markers):
            _refuse(test, "the test uses neither the sim nor the sim_seed fixture")
        return
    seeds = _marked_seeds(test)
    seeds = (options.sim_seeds or seeds) if options.sim_seed is None else [options.sim_seed]
    metafunc.parametrize(_PARAMETER, seeds, ids="seed{}".format)


def _marked_seeds(test: pytest.Item) -> Sequence[int]:
    if (marker := test.get_closest_marker("sim_seeds")) is None:
        return [0]
    try:
        (given,) = [*marker.args, *marker.kwargs.values()]
        every = given if isinstance(given, Iterable) else range(integer(given, "a count"))
        seeds = list(dict.fromkeys(integer(seed, "a seed") for seed in every))
    except (TypeError, ValueError):
        seeds = []
    if not seeds:
        _refuse(test, "it takes a count above 0, or a list of whole numbers")
    return seeds


def _refuse(test: pytest.Item, why: str) -> None:
    pytest.fail(f"{test.nodeid} has a wrong sim_seeds marker: {why}", pytrace=False)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item,
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    if report.failed and (seed := parameters.get(_PARAMETER)) is not None:
        path = os.path.relpath(item.path, item.config.invocation_params.dir)
        test = shlex.quote(f"{path}::{item.nodeid.partition('::')[2]}")
        # On the report, it reaches the terminal from pytest-xdist's workers too.
        vars(report)["sim_replay"] = f"seed {seed} failed. Replay: pytest {test} --sim-seed={seed}"
    return report


def pytest_terminal_summary(terminalreporter: "pytest.TerminalReporter") -> None:
    reports = [*terminalreporter.getreports("failed"), *terminalreporter.getreports("error")]
    if lines := [each.sim_replay for each in reports if hasattr(each, "sim_replay")]:
        terminalreporter.section("failed simulations")
        for line in dict.fromkeys(lines):
            terminalreporter.line(line)
