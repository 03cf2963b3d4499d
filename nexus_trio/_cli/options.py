"""Types for the command line's options."""

import click

from .._config.units import parse_seconds


class Time(click.types.FloatParamType):
    """Seconds, or a time with units, as in the settings."""

    name = "time"

    def __init__(self, *, zero: bool = False) -> None:
        self._zero = zero

    def convert(
        self, value: object, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        try:
            return parse_seconds(value, zero=self._zero)
        except ValueError as error:
            self.fail(f"{value!r}: {error}", param, ctx)
