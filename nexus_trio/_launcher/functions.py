"""Hands a function to the processes that `launch` starts. It is the one use of pickle.

A function from a notebook's cell is in no module that they could import. The pickle lies in a
folder that only this user can open, and whose name only they are told. It crosses no socket.
"""

import inspect
import logging
import pickle
from collections.abc import Callable
from typing import Any

from .._arrays.registry import register_type, registrations

logger = logging.getLogger("nexus_trio")


def pack_function(function: Callable[..., Any]) -> list[bytes]:
    """The function, and then each registered type. A class that is in several stays one class."""
    import cloudpickle

    if not callable(function) or (
        inspect.isfunction(function)
        and not inspect.iscoroutinefunction(inspect.unwrap(function))
        and not inspect.iscoroutinefunction(function)
    ):
        raise TypeError(f"function must be an async function or 'module:name', not {function!r}")
    try:
        pickles = [cloudpickle.dumps(function)]
    except Exception as error:
        raise TypeError(
            f"{function!r} cannot be handed to other processes, since a global or a closure that "
            f"it uses cannot: {error}. Make that object inside the function."
        ) from error
    for registration in registrations():
        try:
            pickles.append(cloudpickle.dumps(tuple(registration)))
        except Exception:  # It may have no part in this job. If it has, the refusal names it.
            logger.debug("launch leaves out the type %s", registration.name, exc_info=True)
    return pickles


def unpack_function(pickles: list[bytes]) -> Any:
    function, *types = pickles
    for each in types:
        try:
            cls, encode, decode, name = pickle.loads(each)
        except ImportError:  # Likewise.
            logger.debug("a registered type cannot be imported", exc_info=True)
        else:
            register_type(cls, encode, decode, name=name)
    return pickle.loads(function)
