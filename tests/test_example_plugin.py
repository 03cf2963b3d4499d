"""The plugin in examples/, and the one in the docs, as their authors would use them."""

import re
import shutil
import subprocess
import sys
import tomllib

import pytest

from support import ROOT
from support.docs_code import code_blocks, write_files
from support.processes import PYTHONPATH, finish

PAGE = "write-a-transport.md"


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The folder of the example's tests, and the variables with which its package is found."""
    home = tmp_path_factory.mktemp("plugin")
    source, site = home / "source", home / "site"
    litter = shutil.ignore_patterns(".*", "build", "*.egg-info")
    shutil.copytree(ROOT / "examples" / "unix-transport", source, ignore=litter)
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", *offline, "--target", site, source]
    subprocess.run(pip, check=True)
    (source / "nexus_trio_unix.py").unlink()
    return source, {"PYTHONPATH": f"{PYTHONPATH}:{site}"}


def run_pytest(processes, *arguments, env=None):
    """With no plugin, so neither pytest-trio nor pytest-timeout. Returns how many passed."""
    env = (env or {}) | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    result = finish(processes.start("-m", "pytest", "-q", *arguments, env=env))
    assert result.returncode == 0, result.stdout + result.stderr
    return int(re.search(r"(\d+) passed", result.stdout)[1])


def test_a_job_runs_over_the_installed_example(processes, installed):
    async def main():
        async with open_world() as comm:  # noqa: F821
            x = await all_reduce(comm, np.full(10**6, comm.rank + 1))  # noqa: F821
            print(x.min(), x.max(), *{peer.transport for peer in comm.stats().values()})

    job = processes.check(3, main, options=["--transports", "unix"], env=installed[1])
    assert sorted(job.stdout.splitlines()) == [f"[{rank}] 6 6 unix" for rank in range(3)]


@pytest.mark.exhaustive
def test_the_example_passes_its_own_tests(processes, installed):
    source, env = installed
    assert run_pytest(processes, source, env=env) > 30


def test_the_code_in_the_docs_passes_its_tests(processes):
    names = write_files(PAGE, processes.folder)
    assert len(names) == len(code_blocks(PAGE)), "a block names no file, so it is not run"
    # The example, which is much the same, runs them all.
    assert run_pytest(processes, "-Werror", "-k", "in_order or killed") == 6


def test_the_entry_point_in_the_docs_names_the_class_there(tmp_path):
    (block,) = code_blocks(PAGE, "toml")
    (target,) = tomllib.loads(block)["project"]["entry-points"]["nexus_trio.transports"].values()
    module, _, name = target.partition(":")
    write_files(PAGE, tmp_path)
    assert f"class {name}:" in (tmp_path / f"{module}.py").read_text()
