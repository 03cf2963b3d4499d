"""The program's own objects in `state`, which are filled in place as an elastic world's are."""

import logging
from collections.abc import Container, MutableMapping
from typing import Any

from nexus_elastic._state import check_state, is_stateful, refill, to_plain_data

from .._nested import on_host, snapshot
from .generators import is_generator

logger = logging.getLogger("nexus_trio")


class UserState:
    def __init__(self, state: MutableMapping[Any, Any] | None) -> None:
        self._state = {} if state is None else state
        self.pinned: dict[Any, Any] = {}  # What `read` gives in place of these entries.
        check_state(self._entries())

    def _entries(self) -> dict[Any, Any]:
        return {key: value for key, value in self._state.items() if not is_generator(value)}

    def read(self, *, without: Container[Any] = ()) -> dict[Any, Any]:
        """Plain data on the host, which may share the objects' memory."""
        pinned = self.pinned
        keys = [key for key in self._entries() if key not in without]
        live = on_host(to_plain_data({key: self._state[key] for key in keys if key not in pinned}))
        return {key: pinned[key] if key in pinned else live[key] for key in keys}

    def objects(self) -> list[Any]:
        """The keys under which there is an object with a ``state_dict``."""
        return [key for key, value in self._state.items() if is_stateful(value)]

    def write(self, data: dict[Any, Any]) -> None:
        """Other entries stay as they are."""
        entries = {key: self._state.get(key) for key in data}
        refill(entries, data)
        self._state.update(entries)
        self.pinned |= snapshot({key: data[key] for key in data if key in self.pinned})

    def resume(self, data: dict[Any, Any], objects: list[Any], source: str) -> None:
        dropped = [key for key in objects if key not in self._state]
        if dropped:
            logger.warning("%s has the state %s, which the script has dropped", source, dropped)
        if added := [key for key in self._entries() if key not in data]:
            logger.warning("%s lacks the state %s, which stays as the script has it", source, added)
        self.write({key: value for key, value in data.items() if key not in dropped})
