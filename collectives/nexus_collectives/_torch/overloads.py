"""The short forms of a group's methods, such as the ``group.allreduce(tensor)`` of DDP's `join`.

PyTorch's C++ binding provides them, and a method that is written in Python hides that binding.
"""

import functools
from collections.abc import Callable
from datetime import timedelta
from types import SimpleNamespace
from typing import Any, TypeVar, cast

import torch
from torch.distributed import ReduceOp

T = TypeVar("T")
F = TypeVar("F")


def eager(method: F) -> F:
    """As on any backend, `torch.compile` does not look inside."""
    return cast(F, torch.compiler.disable(method))


def overloaded(
    leading: int, *names: str, listed: bool = False
) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """For a method that takes `leading` arguments, and then PyTorch's object of options.

    In place of that object it will take `names` and ``timeout``. If the leading arguments are
    `listed`, each in a list of one, it will also take them bare.
    """

    def decorate(method: Callable[..., T]) -> Callable[..., T]:
        @eager
        @functools.wraps(method)
        def call(group: object, *args: Any, opts: Any = None, **keywords: Any) -> T:
            first, rest = args[:leading], args[leading:]
            if len(rest) == 1 and hasattr(rest[0], "asyncOp"):
                opts = rest[0]
            if opts is None:
                if listed and any(map(torch.is_tensor, first)):
                    first = tuple([each] for each in first)
                opts = _options(method.__name__, (*names, "timeout"), rest, keywords)
            return method(group, *first, opts)

        return call

    return decorate


def _options(
    method: str, names: tuple[str, ...], args: tuple[Any, ...], keywords: dict[str, Any]
) -> SimpleNamespace:
    if len(args) > len(names) or not set(keywords) <= set(names[len(args) :]):
        raise TypeError(f"after its tensors, {method} takes opts, or else {', '.join(names)}")
    given = dict(zip(names, args, strict=False)) | keywords
    op = given.get("op", ReduceOp.SUM)
    return SimpleNamespace(
        reduceOp=op if type(op) is ReduceOp else ReduceOp(op),
        rootRank=given.get("root", 0),
        asyncOp=True,
        timeout=given.get("timeout") or timedelta(0),
    )
