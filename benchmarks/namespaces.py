"""Hosts made of network namespaces. They are those of the tests, and need root."""

import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from types import SimpleNamespace

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from support.hosts import PORT, Host, Hosts, why_unavailable

__all__ = ["Host", "launchers", "open_hosts", "why_unavailable"]


@contextmanager
def open_hosts(count: int, cables: Sequence[int] = ()) -> Iterator[list[Host]]:
    """`cables` are the rates, in Mbit/s, of eth1, eth2 and so on between the first two."""
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(Hosts(SimpleNamespace(folder=Path(folder)))) as hosts,
    ):
        places = hosts.add(count)
        for rate in cables:
            hosts.join(*places[:2], rate)
        yield places


def launchers(hosts: list[Host], launcher: list[str], program: list[str]) -> list[list[str]]:
    """The commands that run `program` as one world, with `nexus-trio run` on each host."""
    options = [f"--hosts={len(hosts)}", f"--rendezvous={hosts[0].address}:{PORT}"]
    return [
        [*host.under, *launcher, *options, f"--host-rank={number}", *program]
        for number, host in enumerate(hosts)
    ]
