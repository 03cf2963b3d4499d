"""Each function checks one kind of setting, given as a value or as a variable's text.

They raise `TypeError` or `ValueError`, with words that go on from "the setting is not valid".
"""

import ipaddress
import operator
import re
from collections.abc import Callable
from typing import Any

from .._addresses import split_address, split_scheme
from .._topology import canonical_topology
from .installed import installed_name

MIN_KEY_LENGTH = 16
MAX_PATHS = 16

_SWITCHES = dict.fromkeys(["1", "true", "yes", "y", "on"], True)
_SWITCHES |= dict.fromkeys(["0", "false", "no", "n", "off"], False)


def parse_whole_number(least: int) -> Callable[[Any], int]:
    def parse(value: Any) -> int:
        if isinstance(value, str) and re.fullmatch("[0-9]+", value.strip()):
            value = int(value)
        if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
            raise ValueError(f"expected a whole number, {least} or more")
        return operator.index(value)

    return parse


def parse_text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError("expected a str")
    return value


def split_list(text: str) -> list[str]:
    """The items between commas. An empty one, as after a last comma, is dropped."""
    return [item for item in map(str.strip, text.split(",")) if item]


def parse_address(value: object) -> str:
    if "," in (address := parse_addresses(value)):
        raise ValueError("expected one address, and not a list")
    return address


def parse_addresses(value: object) -> str:
    addresses = split_list(parse_text(value)) or [""]
    for address in addresses:
        split_address(address)
    return ",".join(addresses)


def parse_paths(value: Any) -> str:
    if isinstance(value, bool):
        raise TypeError("expected a number of connections, or interfaces")
    names = value if isinstance(value, list | tuple) else str(value).replace(",", " ").split()
    is_count = len(names) == 1 and re.fullmatch("[0-9]+", str(names[0]))
    if not 1 <= (count := int(names[0]) if is_count else len(names)) <= MAX_PATHS:
        raise ValueError(f"expected 1 to {MAX_PATHS} paths")
    return str(count) if is_count else ",".join(map(_parse_path, names))


def _parse_path(name: object) -> str:
    if re.fullmatch(r"[A-Za-z_][\w.-]{0,14}", text := parse_text(name), re.ASCII):
        return text
    try:
        return str(ipaddress.ip_network(re.sub(r"[][]", "", text), strict=False))
    except ValueError:
        raise ValueError(f"{text!r} is no interface's name, no subnet and no IP address") from None


def parse_rendezvous(value: object) -> str:
    addresses = []
    for scheme, rest in map(split_scheme, split_list(parse_text(value)) or [""]):
        if not split_address(rest)[1]:
            raise ValueError("expected host:port or quic://host:port, with a port above 0")
        addresses.append(f"{installed_name(scheme)}://{rest}" if scheme else rest)
    return ",".join(addresses)


def parse_switch(value: object) -> bool:
    if isinstance(value, bool):
        return value
    if (text := str(value).strip().lower()) not in _SWITCHES:
        raise ValueError("expected 1 or 0")
    return _SWITCHES[text]


def parse_monitor(value: object) -> bool | int:
    if (text := str(value).strip().lower()) in _SWITCHES:
        return _SWITCHES[text]
    if not (re.fullmatch("[0-9]{1,5}", text) and 1 < int(text) < 2**16):
        raise ValueError("expected 1, 0 or a port")
    return int(text)


def parse_topology(value: object) -> str:
    return canonical_topology(parse_text(value))


def parse_key(value: object) -> str:
    if len(key := parse_text(value)) < MIN_KEY_LENGTH:
        raise ValueError(f"a key has {MIN_KEY_LENGTH} characters or more")
    return key


def parse_transports(value: Any) -> tuple[str | type, ...]:
    if isinstance(value, str):
        value = value.replace(",", " ").split()
    elif isinstance(value, type):
        value = [value]
    elif isinstance(value, set | frozenset):
        raise TypeError("their order matters, so pass a list")
    transports = tuple(value)
    if not transports or not all(each and isinstance(each, str | type) for each in transports):
        raise ValueError("expected the names or the classes of one or more transports")
    spelt = (installed_name(each) if isinstance(each, str) else each for each in transports)
    return tuple(dict.fromkeys(spelt))
