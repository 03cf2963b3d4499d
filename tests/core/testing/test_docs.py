"""The code in docs/simulation.md."""

import re
import shlex

import pytest

from support.docs_code import code_blocks, write_files

PAGE = "simulation.md"


@pytest.fixture
def project(pytester):
    pytester.makeini("[pytest]\ntrio_mode = true\naddopts = -Werror -p no:hypothesispytest")
    write_files(PAGE, pytester.path)
    assert all(block.startswith("# test_") for block in code_blocks(PAGE))
    return pytester


def test_the_examples_pass(project):
    project.runpytest("test_job.py").assert_outcomes(passed=17)


def test_the_sweep_finds_the_race_and_says_how_to_replay_it(project):
    (session,) = code_blocks(PAGE, "console")
    command, _, shown = session.splitlines()
    result = project.runpytest(*shlex.split(command)[2:])
    assert 0 < result.parseoutcomes()["failed"] < 10
    # Which seeds fail changes with the engine.
    line = next(line for line in result.outlines if "Replay" in line)
    assert re.sub(r"\d+", "N", line) == re.sub(r"\d+", "N", shown)
    project.runpytest(*shlex.split(line.partition("pytest ")[2])).assert_outcomes(failed=1)
