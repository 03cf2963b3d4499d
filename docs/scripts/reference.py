"""Writes the API reference in ``docs/api`` from the docstrings. ``make docs`` runs this."""

import inspect
import re
import sys
from pathlib import Path

import click

from surface import Name, commands, python_names

FOLDER = Path(__file__).parent.parent / "api"

_NOTICE = "<!-- `make docs` writes this file from the docstrings. Change those. -->"
_INTRODUCTION = """\
# API reference

What these pages list is public, and later releases keep it. Anything else may change, even where
its name has no underscore. A class that is shown without brackets is a protocol, or one that only
the library makes. [Settings](../settings.md) has the `NEXUS_TRIO_…` variables, and
[the simulator's page](../simulation.md) has the pytest plugin.
"""


def pages() -> dict[str, str]:
    """The text of each file."""
    texts, rows = {}, []
    for module, names in python_names().items():
        if names:
            doc = sys.modules[module].__doc__
            links = ", ".join(f"[`{each.name}`](#{_anchor(each, names)})" for each in names)
            texts[f"{module}.md"] = [f"# `{module}`", _prose(doc), links, *map(_section, names)]
            rows.append(f"| [`{module}`]({module}.md) | {doc.splitlines()[0]} |")
    texts["commands.md"] = ["# The command line", *map(_command, commands().items())]
    rows.append("| [The command line](commands.md) | `nexus-trio` and its subcommands. |")
    texts["README.md"] = [_INTRODUCTION, "\n".join(["| Page | Contents |", "|---|---|", *rows])]
    return {
        name: "\n\n".join(part.strip() for part in [_NOTICE, *parts]) + "\n"
        for name, parts in texts.items()
    }


def _anchor(name: Name, names: list[Name]) -> str:
    twins = [each for each in names if each.name.lower() == name.name.lower()]
    return name.name.lower() + (f"-{index}" if (index := twins.index(name)) else "")


def _section(name: Name) -> str:
    parts = [f"## `{name.name}`", _code(name), _prose(name.doc)]
    if name.bases:
        parts.append(f"Bases: {', '.join(f'`{each}`' for each in name.bases)}.")
    if not name.is_exported:
        parts.append("It cannot be imported: the library hands it out.")
    for member in name.members:
        if member.doc:
            parts += [f"### `{name.name}.{member.name}`", _code(member), _prose(member.doc)]
    return "\n\n".join(parts)


def _code(name: Name) -> str:
    """A call as a program writes it. The members that have no section follow their class."""
    lines = [_signature(name)]
    lines += [f"    .{_signature(each)}" for each in name.members if not each.doc]
    return "\n".join(["```text", *lines, "```"])


def _signature(name: Name) -> str:
    start = f"{name.usage} {name.name}".strip()
    if name.parameters is None:
        return start + (name.type and f": {name.type}") + (name.value and f" = {name.value}")
    arguments, end = name.arguments(typed=True), name.type and f" -> {name.type}"
    if len(line := f"{start}({', '.join(arguments)}){end}") <= 100:
        return line
    return "\n".join([f"{start}(", *(f"    {each}," for each in arguments), f"){end}"])


def _prose(doc: str) -> str:
    """Docstrings are Markdown but for their ``Args:`` and ``Attributes:``, and ``::``."""

    def as_list(match: re.Match[str]) -> str:
        items = re.sub(r"(?m)^    ([*\w]+):", r"- `\1`:", match[2])
        return f"{match[1]}:\n\n" + re.sub(r"(?m)^ {8}", "  ", items)

    doc = re.sub(r"(?m)^(Args|Attributes):\n((?:    .*\n?)+)", as_list, doc)
    return re.sub(r"(?m)( ?)::$", lambda match: "" if match[1] else ":", doc).strip()


def _command(item: tuple[str, click.Command]) -> str:
    """Not the output of ``--help``, whose layout changes with the version of click."""
    words, command = item
    arguments = [each for each in command.params if isinstance(each, click.Argument)]
    usage = [words, *(each.name.upper() + "…" * (each.nargs == -1) for each in arguments)]
    parts = [f"## `{' '.join(usage)}`", inspect.cleandoc(command.help)]
    if options := [each for each in command.params if isinstance(each, click.Option)]:
        parts.append("\n".join(["| Option | Meaning |", "|---|---|", *map(_option, options)]))
    return "\n\n".join(parts)


def _option(option: click.Option) -> str:
    value = "" if option.is_flag else f" {option.metavar or option.type.name.split()[0].upper()}"
    notes = [re.sub(r" +\[default: (.*)\]", r" Default: \1.", option.help or "")]
    if choices := getattr(option.type, "choices", None):
        notes.append(f"One of {', '.join(f'`{each}`' for each in choices)}.")
    if option.show_default:
        default = ",".join(option.default) if option.multiple else option.default
        notes.append(f"Default: `{default}`.")
    if option.required:
        notes.append("Required.")
    return f"| `{', '.join(option.opts)}{value}` | {' '.join(notes).strip()} |"


if __name__ == "__main__":
    texts = pages()
    FOLDER.mkdir(exist_ok=True)
    for old in FOLDER.glob("*.md"):
        old.unlink()
    for file, text in texts.items():
        (FOLDER / file).write_text(text, encoding="utf-8")
