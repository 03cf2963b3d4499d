"""Times and sizes, as numbers or as people write them. Errors are worded as in `parsers`."""

import math
import operator
import re
from datetime import timedelta
from decimal import Decimal
from typing import Any

_NUMBER = r"(?:[0-9][0-9_]*\.?[0-9]*|\.[0-9]+)(?:e[+-]?[0-9]{1,3})?"
_QUANTITY = re.compile(rf"({_NUMBER})\s*([a-zμ]+)\s*")

_SECONDS = {
    name: Decimal(seconds)
    for seconds, names in [
        ("1e-6", "us μs microsecond microseconds"),
        ("1e-3", "ms msec msecs millisecond milliseconds"),
        ("1", "s sec secs second seconds"),
        ("60", "m min mins minute minutes"),
        ("3600", "h hr hrs hour hours"),
        ("86400", "d day days"),
    ]
    for name in names.split()
}

_BYTES = dict.fromkeys(["b", "byte", "bytes"], 1)
for _power, _prefix in enumerate("kmgt", 1):
    _BYTES[f"{_prefix}b"] = 1000**_power
    _BYTES[f"{_prefix}i"] = _BYTES[f"{_prefix}ib"] = 1024**_power


def parse_seconds(value: Any, *, zero: bool = False) -> float:
    """A time above 0, or 0 too if `zero` is true. A number without a unit counts seconds."""
    if isinstance(value, timedelta):
        value = value.total_seconds()
    elif isinstance(value, str):
        value = _add_up_units(_tidy(value))
    try:
        seconds = math.nan if isinstance(value, bool) else float(value)
    except (OverflowError, TypeError, ValueError):
        seconds = math.nan
    if not (seconds > 0 or (zero and seconds == 0)):
        least = "of 0 or more" if zero else "above 0"
        raise ValueError(f"expected a time {least}, such as 30 (seconds), 500ms, 5m, 1h30m or inf")
    return seconds


def _add_up_units(text: str) -> Decimal | str:
    """The seconds in a text with units. Any other text is returned as it is."""
    if re.fullmatch("[0-9]+:[0-9]{2}", text):
        first, second = map(int, text.split(":"))
        raise ValueError(f"that may mean {first}h{second}m or {first}m{second}s. Write one of them")
    text = re.sub("^([0-9]+):([0-9]{2}):([0-9]{2})$", r"\1h\2m\3s", text)
    parts = _QUANTITY.findall(text)
    if not parts or _QUANTITY.sub("", text) or any(unit not in _SECONDS for _, unit in parts):
        return text
    return sum((Decimal(number) * _SECONDS[unit] for number, unit in parts), Decimal(0))


def parse_byte_count(value: Any) -> int:
    """A fraction of a byte is dropped if it comes from a unit, as in 0.1MiB, or else refused."""
    if isinstance(value, str):
        value = _read_size(_tidy(value))
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < 0:
        raise ValueError("expected a number of bytes, such as 1048576, 64MiB or 1.5GB")
    if value >= 2**63:
        raise ValueError("that is more than any machine holds")
    return operator.index(value)


def _read_size(text: str) -> int | float | None:
    if re.fullmatch(_NUMBER, text):
        return int(Decimal(text)) if text.isdecimal() else float(text)
    if (match := _QUANTITY.fullmatch(text)) is None:
        return None
    number, unit = match.groups()
    if f"{unit}ib" in _BYTES:  # Kubernetes reads a bare M as 10**6, and Docker and Slurm as 2**20.
        written = number + unit.upper()
        raise ValueError(f"that may mean {written}iB, by 1024s, or {written}B. Write one of them")
    return int(Decimal(number) * _BYTES[unit]) if unit in _BYTES else None


def _tidy(text: str) -> str:
    if re.search("[0-9],[0-9]", text):
        raise ValueError(
            "a comma may mark a fraction or thousands. Write a fraction with a point, and "
            "thousands with nothing"
        )
    return text.strip().casefold()
