"""Why a remote call has no result, in a form that travels back to its caller."""

import reprlib
import traceback
from contextlib import suppress
from typing import Literal

import msgspec
import numpy as np

from ..._arrays.values import decode_value, encode_value
from ..._errors import NexusError, RemoteError
from ..causes import clip

# With these a mishap always fits one frame.
_MOST_ARGUMENTS = 16
_LARGEST_ARGUMENT = 16 * 1024


class Mishap(msgspec.Struct, frozen=True, array_like=True):
    kind: Literal["raised", "unknown", "closing"]
    text: str  # It continues a sentence that begins with the callee's name.
    exception_type: str | None = None
    arguments: tuple[tuple[str, bytes], ...] = ()  # The repr of each, and its value if it has one.

    @classmethod
    def of(cls, error: BaseException) -> "Mishap":
        trace = "".join(traceback.format_exception(error)).rstrip()
        arguments = tuple(map(_pack_argument, error.args[:_MOST_ARGUMENTS]))
        name = clip(type(error).__name__, 200)
        return cls("raised", clip(f"raised an exception:\n\n{trace}"), name, arguments)

    def as_error(self, operation: str, callee: str, rank: int | None) -> RemoteError:
        return RemoteError(
            f"{operation} failed: {callee} {self.text}",
            rank=rank,
            kind=self.kind,
            exception_type=self.exception_type,
            exception_args=[_unpack_argument(*each) for each in self.arguments],
        )

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self)


decode_mishap = msgspec.msgpack.Decoder(Mishap).decode


def _pack_argument(argument: object) -> tuple[str, bytes]:
    encoded, words = b"", reprlib.Repr()  # Which survives a `__repr__` that raises.
    words.maxstring = words.maxother = 1000
    with suppress(Exception):  # The program's own `encode` may raise anything.
        if (whole := encode_value(argument)).nbytes <= _LARGEST_ARGUMENT:
            encoded = whole.tobytes()
    return clip(words.repr(argument), 1000), encoded


def _unpack_argument(text: str, encoded: bytes) -> object:
    with suppress(NexusError):  # It has none, or its type is not registered here.
        return decode_value(np.frombuffer(bytearray(encoded), np.uint8))
    return text
