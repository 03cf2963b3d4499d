"""What an operator's command and a rank's monitor say to each other.

    command                     monitor
      Locate            ->
                        <-      Located, which a rendezvous and a rank's transports give too
      AskReport         ->
                        <-      Report
      AskStacks         ->
                        <-      Stacks
      AskAfter          ->
                        <-      Hearsay
      Command           ->
                        <-      Heard
      Attend            ->
                        <-      Heard, and when the rank leaves its world, Ending

A connection opens with the handshake, and carries one of these. Ranks go by their members' ids.
"""

from typing import Literal

import msgspec

from .._startup.messages import RankInfo

CommandName = Literal["drain", "save", "stop"]


class AskReport(msgspec.Struct, frozen=True, tag=True):
    known: dict[bytes, int] = {}  # By world, the epoch whose members need not be sent again.
    with_history: bool = False


class AskStacks(msgspec.Struct, frozen=True, tag=True):
    whole: bool  # Whether to include the runtime's own frames, threads and tasks.


class AskAfter(msgspec.Struct, frozen=True, tag=True):
    """What is known of another member, which does not answer."""

    member: int


class Command(msgspec.Struct, frozen=True, tag=True):
    name: CommandName


class Attend(msgspec.Struct, frozen=True, tag=True):
    """Stay until the rank's block ends. Meanwhile one that `is_to_leave` counts as leaving."""

    is_to_leave: bool


class Frame(msgspec.Struct, frozen=True):
    function: str
    file: str
    line: int


class Stack(msgspec.Struct, frozen=True):
    kind: Literal["thread", "task"]
    name: str
    frames: tuple[Frame, ...]  # The innermost is last.
    count: int  # Of the threads or tasks that have it.


class Stacks(msgspec.Struct, frozen=True):
    stacks: list[Stack]
    left_out: int


class Hearsay(msgspec.Struct, frozen=True):
    is_stopped: bool = False  # According to the kernel, if the two share a host.
    doing: str = ""  # According to its last heartbeat.


class Turn(msgspec.Struct, frozen=True):
    """Which collective call a wait is in."""

    context: int
    tag: int
    numbers: dict[int, int]  # The call's number for each other member, as that one counts.


class Wait(msgspec.Struct, frozen=True):
    call: str
    seconds: float
    members: list[int]  # Those from whom it needs a frame next, unless anyone's would do.
    turn: Turn | None
    is_aside: bool  # It is for a message, in a task beside others that go on.


class PastCall(msgspec.Struct, frozen=True):
    call: str
    count: int  # In a row.
    seconds_ago: float


class Link(msgspec.Struct, frozen=True, array_like=True):
    transport: str
    sent: int  # Bytes.
    end: str  # Why the peer takes no more part, if it does not.


class Pace(msgspec.Struct, frozen=True):
    """One rank's part in the last updates. The three shares add up to 1."""

    speed: float  # Samples for each second in which it has not waited.
    loading: float
    computing: float
    waiting: float


class Load(msgspec.Struct, frozen=True):
    """One member's part in a pool."""

    queued: int  # Of the tasks that it has submitted, those that wait for a worker.
    running: int  # Slots in use.
    capacity: int
    done: int  # Tasks that it has run.
    retried: int  # Tasks of its own that have lost a worker, and were to run again.
    longest: float  # Seconds for which its oldest slot has been in use.
    clients_waiting: int  # For room.
    is_draining: bool


class Checkpoint(msgspec.Struct, frozen=True):
    """The last that a rank has set out to write."""

    seconds_ago: float  # When its state was taken.
    path: str | None
    error: str | None


class Ending(msgspec.Struct, frozen=True):
    failure: str  # The exception that has left the rank's block, if any.
    checkpoint: Checkpoint | None


class Training(msgspec.Struct, frozen=True):
    step: int
    total_steps: int | None
    epoch: int  # From 0.
    epochs: int | None = None
    samples: int = 0
    loss: float | None = None
    throughput: float | None = None  # Samples a second.
    seconds_left: float | None = None
    checkpoint: Checkpoint | None = None


class Point(msgspec.Struct, frozen=True, array_like=True):
    time: float
    step: float
    value: float


class Mark(msgspec.Struct, frozen=True):
    kind: Literal["start", "loss", "join", "checkpoint"]
    time: float
    step: int
    text: str


class History(msgspec.Struct, frozen=True):
    curves: dict[str, list[Point]] = {}  # ``loss``, ``samples`` and others that every run has.
    scalars: dict[str, list[Point]] = {}  # The program's own.
    marks: list[Mark] = []


class Job(msgspec.Struct, frozen=True):
    """What all its ranks say alike, more or less."""

    name: str | None
    script: str
    addresses: list[str]  # Of its rendezvous.
    is_elastic: bool
    commands: list[CommandName] = []
    min_size: int = 1
    max_size: int | None = None
    arguments: str = ""  # The script's, as `name_arguments` gives them.


class Report(msgspec.Struct, frozen=True):
    job: Job
    me: RankInfo
    seconds: float  # Since it has come to the rendezvous.
    cpu_seconds: float
    memory: int  # Resident bytes.
    starting: str = ""  # What start-up waits for. The rest is for a world that has formed.
    world: bytes = b""
    epoch: int = 0
    members: list[RankInfo] | None = None
    is_leaving: bool = False  # It has been told to, or is about to be.
    doors: list[str] = []  # Where a joiner can ask this member.
    blocked: float = 0.0  # The seconds for which its event loop has not run, if that is long.
    where: Frame | None = None  # The innermost of the program's own frames.
    waits: list[Wait] = []
    calls: list[PastCall] = []
    counts: list[tuple[int, int, int]] = []  # A context, a tag, and the calls made on it.
    waiting: float = 0.0  # Its `WaitingShare`.
    links: dict[int, Link] = {}
    training: Training | None = None
    pace: Pace | None = None
    history: History | None = None
    load: Load | None = None
