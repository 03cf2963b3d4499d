"""What the command and each host's agent say to each other, through ssh, as lines of JSON.

    command                     agent
                        <-      Hello
      Plan              ->
                        <-      Ready
      Start             ->      once every host is ready
      Signal            ->      every second, mostly with none in it
                        <-      the job's output

So the key and the script's arguments pass through no shell, and are in no list of processes. The
agent's lines begin with `MARK`, since a login script may print before them.
"""

import json
from importlib.metadata import version
from typing import TypeVar

import msgspec

from ..._security.auth import WIRE_VERSION

T = TypeVar("T")

MARK = b"nexus-trio agent: "
PULSE = 1.0  # Seconds.
NOT_BEGUN = 254  # An agent's exit code if its launcher has failed, so that others may wait for it.
SILENCE = 30.0  # After so many seconds without a line, the agent takes ssh for lost.


class Hello(msgspec.Struct, frozen=True):
    """Every release must keep its first field."""

    release: str
    host: str = ""
    own_address: str | None = None  # The two ends of the ssh connection.
    callers_address: str | None = None


class Task(msgspec.Struct, frozen=True):
    """What to run, as the options of `nexus-trio run` say."""

    script: str
    args: list[str] = []
    is_module: bool = False
    folder: str | None = None
    environment: dict[str, str] = {}
    minimum: int | None = None
    restarts: int = 0
    grace: float | None = None
    prefix: bool = True


class Plan(msgspec.Struct, frozen=True):
    task: Task
    key: str
    counts: list[int]
    host: int


class Ready(msgspec.Struct, frozen=True):
    problem: str | None = None
    port: int = 0  # It is kept free, for the rendezvous.


class Start(msgspec.Struct, frozen=True):
    rendezvous: str | None  # None for a job of one host.


class Signal(msgspec.Struct, frozen=True):
    number: int = 0


def release() -> str:
    return f"{version('nexus-trio')} (wire version {WIRE_VERSION})"


def encode(message: msgspec.Struct) -> bytes:
    """`json` keeps an argument that is not UTF-8, which msgspec would refuse."""
    return f"{json.dumps(message, default=msgspec.structs.asdict)}\n".encode()


def decode(line: bytes, kind: type[T]) -> T:
    fields = json.loads(line)
    if kind is Plan:
        fields["task"] = Task(**fields["task"])
    known = {each.name for each in msgspec.structs.fields(kind)}  # type: ignore[arg-type]
    return kind(**{name: value for name, value in fields.items() if name in known})
