"""Settings, from arguments and from the environment."""

import difflib
import math
import operator
import os
import re
import warnings
from collections.abc import Callable
from typing import Any

import attrs

from ._addresses import split_address, split_scheme
from ._errors import ConfigError
from ._registry import DEFAULT_TRANSPORTS, installed_transports, transport_name
from ._topology import check_topology

PREFIX = "NEXUS_TRIO_"
MIN_KEY_LENGTH = 16

_UNITS = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9}
_UNITS |= {"kib": 2**10, "mib": 2**20, "gib": 2**30}
_SWITCHES = dict.fromkeys(["1", "true", "yes", "on"], True)
_SWITCHES |= dict.fromkeys(["0", "false", "no", "off"], False)


def _setting(parse: Callable[[Any], object], default: object = None, secret: bool = False) -> Any:
    """A field that falls back on its variable, then on `default`, and that `parse` checks."""

    def convert(value: object, field: "attrs.Attribute[object]") -> object:
        source = f"Config.{field.name}"
        if value is None:
            source = PREFIX + field.name.upper()
            value = os.environ.get(source, "").strip()
            if not value:
                return default
        try:
            return parse(value)
        except (TypeError, ValueError) as error:
            shown = "" if secret else f" = {value!r}"
            raise ConfigError(f"{source}{shown} is not valid: {error}") from None

    converter = attrs.Converter(convert, takes_field=True)
    return attrs.field(default=None, converter=converter, repr=not secret)


def _whole_number(least: int) -> Callable[[Any], int]:
    def parse(value: Any) -> int:
        if isinstance(value, str) and re.fullmatch("[0-9]+", value):
            value = int(value)
        if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
            raise ValueError(f"expected a whole number, {least} or more")
        return operator.index(value)

    return parse


def _byte_count(value: Any) -> int:
    if isinstance(value, str):
        match = re.fullmatch(r"([0-9]+) *([a-z]*)", value.lower())
        if match is None or match[2] not in _UNITS:
            raise ValueError("expected a number of bytes, such as 1048576 or 16MiB")
        value = int(match[1]) * _UNITS[match[2]]
    count = _whole_number(0)(value)
    if count >= 2**63:
        raise ValueError("that is more than any machine holds")
    return count


def _seconds(value: Any) -> float:
    try:
        seconds = math.nan if isinstance(value, bool) else float(value)
    except (OverflowError, TypeError, ValueError):
        seconds = math.nan
    if not seconds > 0:
        raise ValueError("expected a number of seconds above 0, or inf")
    return seconds


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError("expected a str")
    return value


def _address(value: object) -> str:
    split_address(address := _text(value))
    return address


def _addresses(value: object) -> str:
    return ",".join(_address(address.strip()) for address in _text(value).split(","))


def _rendezvous(value: object) -> str:
    addresses = [address.strip() for address in _text(value).split(",")]
    if not all(split_address(split_scheme(address)[1])[1] for address in addresses):
        raise ValueError("expected host:port or quic://host:port, with a port above 0")
    return ",".join(addresses)


def _switch(value: object) -> bool:
    if isinstance(value, bool):
        return value
    if str(value).lower() not in _SWITCHES:
        raise ValueError("expected 1 or 0")
    return _SWITCHES[str(value).lower()]


def _topology(value: object) -> str:
    check_topology(topology := _text(value))
    return topology


def _key(value: object) -> str:
    if len(key := _text(value)) < MIN_KEY_LENGTH:
        raise ValueError(f"a key has {MIN_KEY_LENGTH} characters or more")
    return key


def _transports(value: Any) -> tuple[str | type, ...]:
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


@attrs.frozen(kw_only=True)
class Config:
    """The settings of one rank.

    A field that is not given comes from the variable ``NEXUS_TRIO_<FIELD>``, or else takes its
    default. A bad value raises `ConfigError`.

    Attributes:
        rendezvous: ``host:port`` or ``quic://host:port`` where ranks meet; several with commas.
        job: A name for the job. Ranks pass over a rendezvous that has another.
        size: The number of ranks.
        rank: This rank. Without one, ranks are given in order of arrival.
        key: The cluster's secret. Without one, the user's key file is read.
        encrypt: Whether links are encrypted. By default, those between hosts are.
        transports: Names or classes, in order of preference.
        listen: ``host`` or ``host:port`` on which transports listen.
        advertise: ``host`` or ``host:port`` that peers are told in its place; several with commas.
        topology: ``full_mesh``, ``k_regular:K`` or ``hypercube``: who has links to whom.
        timeout: Seconds that start-up or a collective may go without progress.
        unreachable_timeout: Seconds until a host that does not answer has failed.
        stall_timeout: Seconds until a live but silent process has failed.
        max_unread: Bytes that each peer may send before this rank receives them.
    """

    rendezvous: str | None = _setting(_rendezvous)
    job: str | None = _setting(_text)
    size: int | None = _setting(_whole_number(1))
    rank: int | None = _setting(_whole_number(0))
    key: str | None = _setting(_key, secret=True)
    encrypt: bool | None = _setting(_switch)
    transports: tuple[str | type, ...] = _setting(_transports, DEFAULT_TRANSPORTS)
    listen: str | None = _setting(_address)
    advertise: str | None = _setting(_addresses)
    topology: str = _setting(_topology, "full_mesh")
    timeout: float = _setting(_seconds, 600.0)
    unreachable_timeout: float = _setting(_seconds, 10.0)
    stall_timeout: float = _setting(_seconds, 300.0)
    max_unread: int = _setting(_byte_count, 16 * 2**20)

    def __attrs_post_init__(self) -> None:
        if self.size is not None and self.rank is not None and self.rank >= self.size:
            raise ConfigError(
                f"rank {self.rank} does not exist in a world of size {self.size}: ranks count "
                f"from 0. Check {PREFIX}RANK and {PREFIX}SIZE."
            )
        self._warn_of_unknown_variables()

    def _warn_of_unknown_variables(self) -> None:
        known = [PREFIX + field.name.upper() for field in attrs.fields(Config)]
        unknown = [name for name in os.environ if name.startswith(PREFIX) and name not in known]
        if not unknown:
            return
        owners = [
            *map(transport_name, self.transports),
            *DEFAULT_TRANSPORTS,
            *installed_transports(),
        ]
        owned = tuple(f"{PREFIX}{owner.upper().replace('-', '_')}_" for owner in owners)
        for name in unknown:
            if not name.startswith(owned):
                close = difflib.get_close_matches(name, known, n=1, cutoff=0.85)
                hint = f" Did you mean {close[0]}?" if close else ""
                warnings.warn(f"{name} is not a setting, and is ignored.{hint}", stacklevel=4)


def setting_sources() -> dict[str, str]:
    """Where each field of ``Config()`` would come from now, in words."""
    variables = {field.name: PREFIX + field.name.upper() for field in attrs.fields(Config)}
    return {
        name: variable if os.environ.get(variable, "").strip() else "default"
        for name, variable in variables.items()
    }


def resolve_config(config: object) -> Config:
    """The `config` argument of a public function, with its default filled in."""
    if config is None:
        return Config()
    if not isinstance(config, Config):
        raise TypeError(f"config must be a nexus_trio.Config, not {type(config).__name__}")
    return config
