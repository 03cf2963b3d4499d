"""Finds all that is public: Python names, commands, variables and entry points.

`reference.py` makes the reference of it, and `tests/test_public_names.py` compares it with the pin.
Types are read from the source, since Python's versions print the same type in different ways.
"""

import ast
import functools
import importlib
import inspect
import itertools
import os
import re
import sys
import textwrap
from collections.abc import Iterator
from importlib.metadata import distribution
from pathlib import Path
from typing import Any
from unittest import mock

import attrs
import click

from nexus_trio import Config

PACKAGES = ["nexus_trio", "nexus_collectives", "nexus_elastic", "nexus_transports"]

# Programs get these from the library and never make one, so their constructors are not public.
# The same goes for a class that a public signature names and no module exports.
HANDED_OUT = {
    "Client",
    "Envelope",
    "Executor",
    "Pool",
    "Received",
    "Batch",
    "BlockingElasticWorld",
    "Change",
    "ElasticWorld",
    "EpochPlan",
    "GpuArray",
    "Handle",
    "QuicConnection",
    "QuicListener",
    "QuicStream",
    "Run",
    "Simulation",
    "StepOutcome",
    "TrainedState",
    "Worker",
}
_SPECIAL_METHODS = {"__aiter__", "__getitem__", "__iter__", "__len__"}


@attrs.frozen
class Name:
    """A function, class or constant of a module, or a method or attribute of a class."""

    name: str
    usage: str = ""  # "await", "async with", "with" or "class".
    parameters: tuple[inspect.Parameter, ...] | None = None  # None if programs do not call it.
    type: str = ""  # Of an attribute, or of what a function returns.
    value: str = ""  # Of a constant.
    doc: str = ""
    bases: tuple[str, ...] = ()
    members: tuple["Name", ...] = ()
    is_exported: bool = True

    def arguments(self, *, typed: bool) -> list[str]:
        words, kinds = [], inspect.Parameter
        for before, each in itertools.pairwise((None, *self.parameters)):
            if each.kind is kinds.KEYWORD_ONLY and (
                before is None or before.kind < kinds.VAR_POSITIONAL
            ):
                words.append("*")
            word = {kinds.VAR_POSITIONAL: "*", kinds.VAR_KEYWORD: "**"}.get(each.kind, "")
            word += each.name + (f": {each.annotation}" if typed and each.annotation else "")
            if each.default is not each.empty:
                word += (" = " if ":" in word else "=") + repr(each.default)
            words.append(word)
        if count := sum(each.kind is kinds.POSITIONAL_ONLY for each in self.parameters):
            words.insert(count, "/")
        return words


def source_files() -> list[Path]:
    return [path for package in PACKAGES for path in sorted(_folder(package).rglob("*.py"))]


def _folder(package: str) -> Path:
    return Path(importlib.import_module(package).__file__).parent


def public_modules() -> list[str]:
    """Those with no underscore before any part of their name."""
    found = []
    for package in PACKAGES:
        folder = _folder(package)
        paths = (each.relative_to(folder.parent).with_suffix("") for each in folder.rglob("*.py"))
        names = (".".join(path.parts).removesuffix(".__init__") for path in paths)
        found += sorted(name for name in names if "._" not in name)
    return found


@functools.cache
def python_names() -> dict[str, list[Name]]:
    """By module. A class that is handed out but not exported is under the first to name it."""
    modules = {name: importlib.import_module(name) for name in public_modules()}
    exports = {
        name: {each: getattr(module, each) for each in getattr(module, "__all__", ())}
        for name, module in modules.items()
    }
    reader = _Reader([each for values in exports.values() for each in values.values()])
    found = {}
    for module, values in exports.items():
        names = [reader.read(modules[module], name, value) for name, value in values.items()]
        while reader.unexported:
            names.append(reader.read_class(reader.unexported.pop(0), is_exported=False))
        found[module] = sorted(names, key=lambda each: (each.usage == "class", each.name))
    return found


class _Reader:
    def __init__(self, exported: list[Any]) -> None:
        self._classes = [each for each in exported if _is_ours(each)]
        self._protocols = [each for each in self._classes if _is_protocol(each)]
        self.unexported: list[type] = []

    def read(self, module: Any, name: str, value: Any) -> Name:
        if _is_ours(value):
            return self.read_class(value)
        if inspect.isfunction(inspect.unwrap(value)):
            return self._function(name, value, skip=0)
        shown = repr(value) if isinstance(value, int) else ""
        return Name(name, value=shown, doc=_constant_doc(module, name))

    def read_class(self, cls: type, *, is_exported: bool = True) -> Name:
        members = {}
        for owner in filter(_is_ours, reversed(cls.__mro__)):
            for name, statement, doc in _declarations(owner):
                if _is_public_member(name) and (name not in members or statement):
                    members[name] = self._member(cls, owner, name, statement, doc)
        protocols = [each for each in self._protocols if _follows(cls, members, each)]
        for name, member in members.items():
            if not member.doc:
                members[name] = attrs.evolve(member, doc=_borrowed_doc(cls, name, protocols))
        parameters = None
        if is_exported and cls.__name__ not in HANDED_OUT:
            parameters = self._constructor(cls, members)
        return Name(
            cls.__name__,
            "class",
            parameters,
            doc=inspect.cleandoc(vars(cls).get("__doc__") or ""),
            bases=tuple(_public_bases(cls, self._classes)),
            members=tuple(members.values()),
            is_exported=is_exported,
        )

    def _constructor(self, cls: type, members: dict[str, Name]) -> tuple[Any, ...] | None:
        if attrs.has(cls):
            parameters = inspect.signature(cls).parameters.values()
            return tuple(each.replace(annotation=members[each.name].type) for each in parameters)
        for owner in filter(_is_ours, cls.__mro__):
            if any(name == "__init__" for name, _, _ in _declarations(owner)):
                return self._function("__init__", vars(owner)["__init__"], skip=1).parameters
        return None if _is_protocol(cls) else ()

    def _member(self, cls: type, owner: type, name: str, statement: Any, doc: str) -> Name:
        value = vars(owner).get(name)
        if isinstance(value, property):
            return attrs.evolve(self._function(name, value.fget, skip=1), parameters=None)
        if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef):
            skip = 0 if isinstance(value, staticmethod) else 1
            return self._function(name, getattr(value, "__func__", value), skip=skip)
        annotation = self._type(getattr(statement, "annotation", None), vars(_home(owner)))
        is_constant = value is not None and not inspect.isdatadescriptor(value)
        return Name(name, type=annotation, value=repr(value) if is_constant else "", doc=doc)

    def _function(self, name: str, function: Any, *, skip: int) -> Name:
        inner = inspect.unwrap(function)
        node, scope = _parse(inner), inner.__globals__
        types = {each.arg: each.annotation for each in ast.walk(node.args) if type(each) is ast.arg}
        parameters = list(inspect.signature(inner).parameters.values())[skip:]
        usage, returns = "await" if inspect.iscoroutinefunction(inner) else "", node.returns
        # What a block gives says more than the type of the generator or the manager behind it.
        managers = {"asynccontextmanager": "async with", "contextmanager": "with"}
        for each in map(ast.unparse, node.decorator_list):
            if each in managers:
                usage, returns = managers[each], returns.slice
        if returns and ast.unparse(returns).startswith("AbstractAsyncContextManager["):
            usage, returns = "async with", returns.slice
        return Name(
            name,
            usage,
            tuple(
                each.replace(annotation=self._type(types[each.name], scope)) for each in parameters
            ),
            type=self._type(returns, scope),
            doc=inspect.cleandoc(function.__doc__ or ""),
        )

    def _type(self, annotation: ast.expr | None, scope: dict[str, Any]) -> str:
        text = ast.unparse(annotation) if annotation else ""
        for word in re.findall(r"(?<![\w.])\w+", text):
            if word[0] != "_" and _is_ours(cls := scope.get(word)) and cls not in self._classes:
                self._classes.append(cls)
                self.unexported.append(cls)
        return text if "Literal" in text else text.replace("'", "")


def _is_ours(value: object) -> bool:
    return isinstance(value, type) and value.__module__.partition(".")[0] in PACKAGES


def _is_protocol(cls: type) -> bool:
    return any(base.__name__ == "Protocol" for base in cls.__bases__)


def _is_public_member(name: str) -> bool:
    # A plugin inherits the tests of `TransportTests`, but does not call them.
    return name in _SPECIAL_METHODS or not name.startswith(("_", "test_"))


def _public_bases(cls: type, public: list[type]) -> Iterator[str]:
    for base in cls.__bases__:
        if base in public or base.__name__ == "Protocol" or base in (Exception, BaseException):
            yield base.__name__
        elif base.__module__.startswith("trio."):
            yield f"trio.abc.{base.__name__}"
        else:
            yield from _public_bases(base, public)


def _follows(cls: type, members: dict[str, Name], protocol: type) -> bool:
    wanted = {name for name, _, _ in _declarations(protocol) if _is_public_member(name)}
    return protocol is not cls and wanted <= members.keys()


def _borrowed_doc(cls: type, name: str, protocols: list[type]) -> str:
    for protocol in protocols:
        if any(each == name for each, _, _ in _declarations(protocol)):
            return f"As `{protocol.__name__}.{name}`."
    for base in cls.__mro__:
        if base.__module__.startswith("trio.") and name in vars(base):
            return f"As `trio.abc.{base.__name__}.{name}`."
    return ""


def _parse(value: Any) -> Any:
    return ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]


@functools.cache
def _modules_classes(module: Any) -> dict[str, ast.ClassDef]:
    tree = ast.parse(inspect.getsource(module))
    return {node.name: node for node in tree.body if isinstance(node, ast.ClassDef)}


@functools.cache
def _home(cls: type) -> Any:
    """The module that defines a class. Errors give the one that exports them as `__module__`."""
    inside = [name for name in sys.modules if f"{name}.".startswith(f"{cls.__module__}.")]
    return next(
        module
        for module in map(sys.modules.get, sorted(inside))
        if vars(module).get(cls.__name__) is cls and cls.__name__ in _modules_classes(module)
    )


@functools.cache
def _declarations(cls: type) -> list[tuple[str, ast.stmt | None, str]]:
    """What a class's body and its methods' ``self.x = …`` define: name, statement and docstring."""
    node = _modules_classes(_home(cls))[cls.__name__]
    found = list(_assignments(node.body, ast.Name))
    for method in node.body:
        if isinstance(method, ast.FunctionDef | ast.AsyncFunctionDef):
            found.append((method.name, method, ""))
            described = list(_assignments(method.body, ast.Attribute))
            found += [each for each in described if each[2] or type(each[1]) is ast.AnnAssign]
            found += [(each.attr, None, "") for each in ast.walk(method) if _is_own_store(each)]
    return found


def _is_own_store(node: ast.AST) -> bool:
    is_store = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
    return is_store and ast.unparse(node.value) == "self"


def _assignments(body: list[ast.stmt], kind: type) -> Iterator[tuple[str, ast.stmt, str]]:
    """A string that follows an assignment is its docstring."""
    for statement, after in itertools.pairwise([*body, None]):
        match after:
            case ast.Expr(ast.Constant(str(text))):
                doc = inspect.cleandoc(text)
            case _:
                doc = ""
        match statement:
            case ast.Assign([target]) | ast.AnnAssign(target) if isinstance(target, kind):
                if isinstance(target, ast.Name):
                    yield target.id, statement, doc
                elif _is_own_store(target):
                    yield target.attr, statement, doc


def _constant_doc(module: Any, name: str) -> str:
    body = ast.parse(inspect.getsource(module)).body
    for node in body:
        if isinstance(node, ast.ImportFrom) and name in (each.name for each in node.names):
            source = importlib.import_module("." * node.level + node.module, module.__package__)
            return _constant_doc(source, name)
    return next(doc for each, _, doc in _assignments(body, ast.Name) if each == name)


def commands() -> dict[str, click.Command]:
    """``nexus-trio`` and its subcommands, by the words that call them."""
    (script,) = distribution("nexus-trio").entry_points.select(group="console_scripts")
    main = script.load()
    ours = distribution("nexus-trio").entry_points.select(group="nexus_trio.commands").names
    context = click.Context(main)
    names = sorted({*main.commands, *ours})
    return {script.name: main} | {f"{script.name} {n}": main.get_command(context, n) for n in names}


def variables() -> dict[str, str | None]:
    """Those of `Config` with their defaults, and any other that the source spells out."""
    with mock.patch.dict(os.environ, clear=True):
        defaults = attrs.asdict(Config(), recurse=False)
    text = "".join(path.read_text() for path in source_files())
    others = dict.fromkeys(re.findall(r"""["'](NEXUS_TRIO_[A-Z0-9_]+)["']""", text))
    fields = {f"NEXUS_TRIO_{name.upper()}": repr(value) for name, value in defaults.items()}
    return dict(sorted((others | fields).items()))


def entry_points() -> list[str]:
    return sorted(f"{each.group} {each.name}" for each in distribution("nexus-trio").entry_points)
