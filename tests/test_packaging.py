"""The package works once it is installed, away from this checkout."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib.util import find_spec

import pytest

from support import ROOT
from support.docs_code import code_blocks
from support.marks import exhaustive

C_MODULES = ["nexus_trio._native", "nexus_transports.shm._rings", "nexus_transports.tcp._frames"]
PACKAGES = ["nexus_trio", "nexus_transports", "nexus_collectives", "nexus_elastic"]


def run(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize(("origin", "has_compiler"), [exhaustive("wheel", True), ("git", False)])
def test_the_readmes_example_runs_when_installed(tmp_path, monkeypatch, origin, has_compiler):
    if not has_compiler:
        monkeypatch.setenv("CC", "/no/compiler")
    source, home = tmp_path / "source", tmp_path / "home"
    shutil.copytree(
        ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "*.so")
    )
    venv.create(home, symlinks=True)
    site = next(home.glob("lib/python*/site-packages"))
    pip = [sys.executable, "-m", "pip"]
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    if origin == "wheel":
        run(*pip, "wheel", *offline, source, cwd=tmp_path)
        (requirement,) = tmp_path.glob("*-cp311-abi3-*.whl")
    else:
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]):
            run(*git, *command, cwd=source)
        requirement = f"git+file://{source}"
    # The dependencies come from this environment, whose own .pth files are not read.
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    run(*pip, "--python", home / "bin/python", "install", "-I", *offline, requirement, cwd=tmp_path)
    shutil.rmtree(source)
    for module in C_MODULES:
        is_built = has_compiler and find_spec(module) is not None
        assert any(site.glob(module.replace(".", "/") + "*.so")) == is_built

    (example,), (shown,) = (code_blocks("../README.md", each) for each in ("python", "console"))
    (home / "hello.py").write_text(example)
    prompt, *expected = shown.splitlines()
    program, *arguments = prompt.removeprefix("$ ").split()
    job = subprocess.run(
        [home / "bin" / program, *arguments], cwd=home, capture_output=True, text=True
    )
    assert sorted(job.stdout.splitlines()) == sorted(expected), job.stderr
    assert job.stderr.count("without a C compiler") == (0 if is_built else len(expected))
    doctor = run(home / "bin" / program, "doctor", "--transports=shm", cwd=home)
    assert ("C modules are not built" in doctor) != is_built
    for package in PACKAGES:
        code = f"import {package}; print({package}.__path__[0])"
        assert run(home / "bin/python", "-c", code, cwd=home).strip() == str(site / package)
        assert (site / package / "py.typed").exists()
