"""The state that a joiner gets: a dict, an object with a ``state_dict``, or dicts of both."""

import copy
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Mapping, MutableMapping
from typing import Any

from nexus_trio import Communicator
from nexus_trio.lowlevel import check_value


def check_state(state: Any) -> None:
    """Raise now what would otherwise show only when the first joiner comes."""
    if not (state is None or isinstance(state, MutableMapping) or _is_stateful(state)):
        raise TypeError(
            "state must be a dict, or have state_dict and load_state_dict, so that a joiner's can "
            f"be filled in. It is a {type(state).__name__}."
        )
    try:
        check_value(snapshot(state))
    except TypeError as error:
        raise TypeError(f"state cannot be sent to a joiner: {error}") from None


async def send_state(comm: Communicator, state: Any, joiner: int) -> None:
    """If it has become unfit to send, the joiner raises. Or else each member would, in its turn."""
    try:
        await comm.send([snapshot(state)], joiner)
    except TypeError as error:
        await comm.send(str(error), joiner)


async def receive_state(comm: Communicator, giver: int) -> Any:
    message = await comm.recv(giver)
    if isinstance(message, str):
        raise TypeError(f"the state of rank {giver} cannot be sent to this joiner: {message}")
    return message[0]


def snapshot(state: Any) -> Any:
    """A message. It shares the state's arrays."""
    if _is_stateful(state):
        return snapshot(state.state_dict())
    if isinstance(state, Mapping):
        taken: Any = copy.copy(state) if _arrives_as_itself(state) else {}
        for key, value in state.items():
            taken[key] = snapshot(value)
        return taken
    return state


def restore(state: Any, saved: Any, *, is_inner: bool = False) -> Any:
    """Return `state` with the contents of `saved`, or `saved` if it cannot take them."""
    if _is_stateful(state):
        state.load_state_dict(saved)
    elif isinstance(state, MutableMapping) and isinstance(saved, dict):
        restored = {key: restore(state.get(key), saved[key], is_inner=True) for key in saved}
        if is_inner and type(state) is not type(saved) and _arrives_as_itself(state):
            state = saved  # The members have another kind of dict here than they began with.
        state.clear()
        for key, value in restored.items():  # A Counter's `update` would add.
            state[key] = value
    else:
        return saved
    return state


def _arrives_as_itself(mapping: Mapping[Any, Any]) -> bool:
    """Any other kind is sent as a dict, and fills the joiner's own."""
    if type(mapping) is defaultdict:
        try:
            check_value(defaultdict(mapping.default_factory))
        except TypeError:
            return False
    return type(mapping) in (dict, Counter, OrderedDict, defaultdict)


def _is_stateful(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
