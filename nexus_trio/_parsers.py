"""Each function checks one kind of setting, given as a value or as a variable's text.

They raise `TypeError` or `ValueError`, with words that go on from "the setting is not valid".
"""

import math
import operator
import re
from collections.abc import Callable
from typing import Any

from ._addresses import split_address, split_scheme
from ._topology import check_topology

MIN_KEY_LENGTH = 16

_UNITS = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9}
_UNITS |= {"kib": 2**10, "mib": 2**20, "gib": 2**30}
_SWITCHES = dict.fromkeys(["1", "true", "yes", "on"], True)
_SWITCHES |= dict.fromkeys(["0", "false", "no", "off"], False)


def parse_whole_number(least: int) -> Callable[[Any], int]:
    def parse(value: Any) -> int:
        if isinstance(value, str) and re.fullmatch("[0-9]+", value):
            value = int(value)
        if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
            raise ValueError(f"expected a whole number, {least} or more")
        return operator.index(value)

    return parse


def parse_byte_count(value: Any) -> int:
    if isinstance(value, str):
        match = re.fullmatch(r"([0-9]+) *([a-z]*)", value.lower())
        if match is None or match[2] not in _UNITS:
            raise ValueError("expected a number of bytes, such as 1048576 or 16MiB")
        value = int(match[1]) * _UNITS[match[2]]
    count = parse_whole_number(0)(value)
    if count >= 2**63:
        raise ValueError("that is more than any machine holds")
    return count


def parse_seconds(value: Any) -> float:
    try:
        seconds = math.nan if isinstance(value, bool) else float(value)
    except (OverflowError, TypeError, ValueError):
        seconds = math.nan
    if not seconds > 0:
        raise ValueError("expected a number of seconds above 0, or inf")
    return seconds


def parse_text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError("expected a str")
    return value


def parse_address(value: object) -> str:
    split_address(address := parse_text(value))
    return address


def parse_addresses(value: object) -> str:
    return ",".join(parse_address(address.strip()) for address in parse_text(value).split(","))


def parse_rendezvous(value: object) -> str:
    addresses = [address.strip() for address in parse_text(value).split(",")]
    if not all(split_address(split_scheme(address)[1])[1] for address in addresses):
        raise ValueError("expected host:port or quic://host:port, with a port above 0")
    return ",".join(addresses)


def parse_switch(value: object) -> bool:
    if isinstance(value, bool):
        return value
    if str(value).lower() not in _SWITCHES:
        raise ValueError("expected 1 or 0")
    return _SWITCHES[str(value).lower()]


def parse_topology(value: object) -> str:
    check_topology(topology := parse_text(value))
    return topology


def parse_key(value: object) -> str:
    if len(key := parse_text(value)) < MIN_KEY_LENGTH:
        raise ValueError(f"a key has {MIN_KEY_LENGTH} characters or more")
    return key


def parse_transports(value: Any) -> tuple[str | type, ...]:
    if isinstance(value, str):
        value = [name.strip() for name in value.split(",")]
    elif isinstance(value, type):
        value = [value]
    elif isinstance(value, set | frozenset):
        raise TypeError("their order matters, so pass a list")
    transports = tuple(value)
    if not transports or not all(each and isinstance(each, str | type) for each in transports):
        raise ValueError("expected the names or the classes of one or more transports")
    return tuple(dict.fromkeys(transports))
