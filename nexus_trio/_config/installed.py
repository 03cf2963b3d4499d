"""Finds the names of transports in their entry points. Nothing is scanned until it is asked."""

from importlib.metadata import EntryPoint, entry_points

DEFAULT_TRANSPORTS = ("cuda_ipc", "shm", "tcp", "quic")
_GROUP = "nexus_trio.transports"


def installed_transports() -> dict[str, list[EntryPoint]]:
    """The entry points that claim each name."""
    found: dict[str, list[EntryPoint]] = {}
    for entry in entry_points(group=_GROUP):
        found.setdefault(entry.name, []).append(entry)
    return found


def installed_name(name: str) -> str:
    """The transport's own spelling of a name such as "TCP" or "cuda-ipc". Any other is kept."""

    def fold(text: str) -> str:
        return text.lower().replace("-", "_")

    if name == fold(name):  # Nearly always, and the scan takes milliseconds.
        return name
    alike = [each for each in installed_transports() if fold(each) == fold(name)]
    return alike[0] if len(alike) == 1 else name


def transport_name(wanted: str | type) -> str:
    return wanted if isinstance(wanted, str) else wanted.__name__


def name_provider(entry: EntryPoint) -> str:
    return f"{entry.dist.name} {entry.dist.version}" if entry.dist else entry.module
