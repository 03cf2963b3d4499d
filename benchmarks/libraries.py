"""How each library is started, and with which settings."""

import os
import platform
import shlex
import sys
from pathlib import Path
from typing import NamedTuple

from jobs import Job
from namespaces import Host, launchers

LAUNCHER = [sys.executable, "-m", "nexus_trio", "run", "--no-prefix"]
INTEL_MPI = Path(sys.prefix, "impi")  # `make bench` installs it.

# Without these, both MPIs fault their temporary buffers in at every large call, and take twice as
# long at 128 MiB.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**32)}


class Work(NamedTuple):
    collectives: tuple[str, ...]
    sizes: tuple[int, ...]
    dtype: str
    seconds: float


class Place(NamedTuple):
    ranks: int  # In all.
    hosts: list[Host]  # Empty for this machine's own network.

    @property
    def shares_cores(self) -> bool:
        return self.ranks > len(os.sched_getaffinity(0))

    @property
    def interface(self) -> str:
        return "eth0" if self.hosts else "lo"

    def launch(self, *program: str) -> list[list[str]]:
        if not self.hosts:
            return [[*LAUNCHER, f"-n{self.ranks}", *program]]
        return launchers(self.hosts, [*LAUNCHER, f"-n{self.ranks // len(self.hosts)}"], [*program])


def job(library: str, work: Work, place: Place, folder: Path) -> Job:
    """Rank 0 of the job prints a line of JSON for each result. `folder` is new and empty."""
    match library:
        case "nexus-trio":
            return _nexus_trio(work, place)
        case "nexus-trio shm":
            return _nexus_trio(work, place, TRANSPORTS="shm")
        case "nexus-trio shared_zeros":
            return _nexus_trio(work, place, "--shared", TRANSPORTS="shm")
        case "nexus-trio tcp":
            return _nexus_trio(work, place, TRANSPORTS="tcp", ENCRYPT="0")
        case "nexus-trio encrypted tcp":
            return _nexus_trio(work, place, TRANSPORTS="tcp", ENCRYPT="1")
        case "Gloo":
            program = _peer("gloo", str(folder / "store"), work)
            return Job(place.launch(*program), {"GLOO_SOCKET_IFNAME": place.interface})
        case "Open MPI":
            return _open_mpi(work, place, folder, "self,sm,tcp")
        case "Open MPI shm":
            return _open_mpi(work, place, folder, "self,sm")
        case "Open MPI tcp":
            return _open_mpi(work, place, folder, "self,tcp")
        case "Intel MPI shm":
            return _intel_mpi(work, place)
    raise ValueError(library)


def why_left_out(library: str, dtype: str) -> str | None:
    if "MPI" in library and dtype in ("float16", "bfloat16"):
        return f"MPI has no {dtype}"
    if library.startswith("Intel MPI"):
        if platform.machine() != "x86_64":
            return "it runs only on x86-64"
        if not (INTEL_MPI / "bin" / "mpiexec").exists():
            return f"it is not in {INTEL_MPI}, where `make bench` installs it"
    return None


def _nexus_trio(work: Work, place: Place, *options: str, **settings: str) -> Job:
    program = ["-m", "nexus_trio", "bench", "--json", *options]
    program += [f"--collective={name}" for name in work.collectives]
    program += [f"--sizes={','.join(map(str, work.sizes))}", f"--dtype={work.dtype}"]
    env = {f"NEXUS_TRIO_{name}": value for name, value in settings.items()}
    return Job(place.launch(*program, f"--seconds={work.seconds}"), env)


def _peer(library: str, argument: str, work: Work) -> list[str]:
    script = str(Path(__file__).with_name("peer_rank.py"))
    lists = [",".join(map(str, each)) for each in (work.collectives, work.sizes)]
    return [script, library, argument, *lists, work.dtype, str(work.seconds)]


def _open_mpi(work: Work, place: Place, folder: Path, transports: str) -> Job:
    mca = {"pml": "ob1", "btl": transports, "btl_tcp_if_include": place.interface}
    if place.shares_cores:
        mca["mpi_yield_when_idle"] = "1"  # Spinning on a shared core would be unfair to it.
    command = [str(Path(sys.executable).with_name("mpiexec")), "-n", str(place.ranks)]
    command += ["--oversubscribe", "--allow-run-as-root"]
    command += [word for setting in mca.items() for word in ("--mca", *setting)]
    if place.hosts:
        slots = [f"{host.address}:{place.ranks // len(place.hosts)}" for host in place.hosts]
        command = [*place.hosts[0].under, *command, "--host", ",".join(slots)]
        command += ["--prtemca", "plm_ssh_agent", str(_write_remote_shell(place.hosts, folder))]
        command += ["--bind-to", "none"]  # Each host would bind its ranks to the same first cores.
    elif not place.shares_cores:
        # That is its default, but --oversubscribe turns it off, and two ranks may spin on one core.
        command += ["--bind-to", "core:overload-allowed"]
    command += [sys.executable, *_peer("mpi", "Open MPI", work)]
    return Job([command], KEEP_FREED_MEMORY)


def _write_remote_shell(hosts: list[Host], folder: Path) -> Path:
    """A script that mpiexec calls in place of ssh. It enters the host, with the environment."""
    arms = [f'{host.address}) shift; exec {shlex.join(host.under)} sh -c "$*";;' for host in hosts]
    path = folder / "enter"
    path.write_text("\n".join(["#!/bin/sh", 'case "$1" in', *arms, "esac", "exit 1", ""]))
    path.chmod(0o700)
    return path


def _intel_mpi(work: Work, place: Place) -> Job:
    env = KEEP_FREED_MEMORY | {"I_MPI_ROOT": str(INTEL_MPI), "I_MPI_FABRICS": "shm"}
    env["MPI4PY_LIBMPI"] = str(INTEL_MPI / "lib" / "libmpi.so.12")
    if place.shares_cores:
        env |= {"I_MPI_WAIT_MODE": "1", "I_MPI_THREAD_YIELD": "2", "I_MPI_SPIN_COUNT": "1"}
    command = [str(INTEL_MPI / "bin" / "mpiexec"), "-bootstrap", "fork", "-n", str(place.ranks)]
    return Job([[*command, sys.executable, *_peer("mpi", "Intel MPI", work)]], env)
