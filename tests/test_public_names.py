"""The public names change only on purpose. `public_names.txt` pins them.

No command writes that file, so a break cannot be blessed by building the reference again.
"""

import ast
import importlib
import inspect
import re
from pathlib import Path
from unittest import mock

import click
import pytest

import nexus_trio
import reference
import surface
from nexus_trio import _pytest_plugin
from support.processes import finish

PIN = Path(__file__).with_name("public_names.txt")


def python_lines():
    def line(owner, each):
        text = f"{owner}.{each.name}"
        if each.parameters is not None:
            text += f"({', '.join(each.arguments(typed=False))})"
        notes = [each.usage, *each.bases, "" if each.is_exported else "not exported"]
        text += each.value and f" = {each.value}"
        return f"{text}  [{', '.join(filter(None, notes))}]" if any(notes) else text

    for module, names in surface.python_names().items():
        for name in names:
            yield line(module, name)
            yield from sorted(line(f"{module}.{name.name}", each) for each in name.members)


def command_lines():
    for words, command in surface.commands().items():
        yield words
        for each in command.params:
            if isinstance(each, click.Argument):
                yield f"{words} {each.name.upper()}{'...' * (each.nargs == -1)}"
                continue
            value = "" if each.is_flag else " VALUE"
            default = f" = {each.default!r}" if each.show_default else ""
            for flag in each.opts + each.secondary_opts:
                yield f"{words} {flag}{value}{default}{'  [required]' * each.required}"
                for choice in getattr(each.type, "choices", ()):
                    yield f"{words} {flag} {choice}"


def pytest_lines():
    _pytest_plugin.pytest_addoption(parser := mock.Mock())
    for call in parser.getgroup().addoption.call_args_list:
        yield f"pytest {call.args[0]}"
    source = inspect.getsource(_pytest_plugin)
    for name in re.findall(r"@pytest.fixture.*\n(?:async )?def (\w+)", source):
        yield f"pytest fixture {name}"


def public_lines():
    return [
        *python_lines(),
        *command_lines(),
        *(f"{name} = {value}" if value else name for name, value in surface.variables().items()),
        *(f"entry point {each}" for each in surface.entry_points()),
        *pytest_lines(),
    ]


def pinned_lines():
    return [line for line in PIN.read_text().splitlines() if line and not line.startswith("#")]


def test_nothing_that_was_promised_has_changed_or_gone():
    broken = sorted(set(pinned_lines()) - set(public_lines()))
    assert not broken, "\n".join(["Programs may rely on these. See CONTRIBUTING.md:", *broken])


def test_nothing_is_public_without_a_promise():
    new = sorted(set(public_lines()) - set(pinned_lines()))
    assert not new, "\n".join([f"Make these private, or add them to {PIN.name}:", *new])


@pytest.mark.parametrize("name", surface.public_modules())
def test_a_public_module_shows_nothing_of_its_own_but_what_it_exports(name):
    module = importlib.import_module(name)
    exported = set(getattr(module, "__all__", ()))
    assert all(hasattr(module, each) for each in exported)  # Some load on first use.
    visible = {
        each
        for each, value in vars(module).items()
        if re.match("[A-Za-z]", each) and f"{name}.{each}" not in surface.public_modules()
        # A module that holds its own code has imports too.
        if hasattr(module, "__path__") or getattr(value, "__module__", None) == name
    }
    assert visible <= exported


def test_every_public_name_has_a_docstring():
    """An attribute may be described in that of its class."""
    missing = []
    for module, names in surface.python_names().items():
        for name in names:
            described = re.findall(r"`(\w+)`|^    (\w+):", name.doc, re.MULTILINE)
            known = {quoted or listed for quoted, listed in described}
            missing += [f"{module}.{name.name}"] * (not name.doc)
            missing += [
                f"{module}.{name.name}.{each.name}"
                for each in name.members
                if not (each.doc or each.name in known or each.name.startswith("__"))
            ]
    missing += [words for words, command in surface.commands().items() if not command.help]
    assert not missing, "\n".join(missing)


def test_the_reference_is_current():
    written = {path.name: path.read_text("utf-8") for path in reference.FOLDER.glob("*.md")}
    assert written == reference.pages(), "run make docs"


def test_every_error_is_a_nexus_error():
    classes = [
        each for each in dict(inspect.getmembers(nexus_trio)).values() if isinstance(each, type)
    ]
    errors = [each for each in classes if issubclass(each, Exception)]
    assert len(errors) == 11
    assert all(issubclass(each, nexus_trio.NexusError) for each in errors)
    assert {each.__module__ for each in errors} == {"nexus_trio"}


def test_type_checkers_see_the_names_that_load_on_first_use():
    tree = ast.parse(inspect.getsource(nexus_trio))
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    seen = {
        each.name: getattr(importlib.import_module(f"nexus_trio.{node.module}"), each.name)
        for node in imports
        for each in node.names
    }
    assert seen == {name: getattr(nexus_trio, name) for name in nexus_trio.__all__}
    assert not hasattr(nexus_trio, "ProtocolError")


def test_any_name_may_be_the_first_to_load(processes):
    def main():
        import importlib
        import sys

        for name in importlib.import_module("nexus_trio").__all__:
            for module in [each for each in sys.modules if each.startswith("nexus_")]:
                del sys.modules[module]
            package = importlib.import_module("nexus_trio")
            assert name in dir(package) and name not in vars(package)
            assert getattr(package, name).__name__ == name

    result = finish(processes.start(processes.script(main), fresh=True))
    assert result.returncode == 0, result.stderr


def test_the_public_submodules_are_there_without_an_import_of_their_own(processes):
    def main():
        import nexus_trio

        assert nexus_trio.lowlevel.MAX_PAYLOAD and nexus_trio.testing.open_simulation

    result = finish(processes.start(processes.script(main), fresh=True))
    assert result.returncode == 0, result.stderr
