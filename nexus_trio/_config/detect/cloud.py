"""Services that run the same command once on each of a job's hosts or pods."""

import re
import socket
from contextlib import suppress
from pathlib import Path

import msgspec

from .placement import Fact, Placement
from .variables import Variables, are_set, raw, read_placement

_HOSTS_FILE = Path("/etc/hosts")


def sagemaker() -> Placement | None:
    if not are_set("SM_HOSTS", "SM_CURRENT_HOST"):
        return None
    read = Variables("SageMaker")
    try:
        hosts = msgspec.json.decode(raw("SM_HOSTS"), type=list[str])
        if len(hosts) <= 1:
            return None
        rank = hosts.index(raw("SM_CURRENT_HOST"))
    except (ValueError, msgspec.DecodeError):
        raise read.error("SM_HOSTS is not a JSON list that holds SM_CURRENT_HOST") from None
    return Placement(
        launcher=read.launcher,
        rank=Fact(rank, "SM_CURRENT_HOST"),
        size=Fact(len(hosts), "SM_HOSTS"),
        job=Fact(read.launcher, "SM_HOSTS"),  # A job has its hosts to itself.
        first_host=Fact(hosts[0], "SM_HOSTS"),
    )


def aws_batch() -> Placement | None:
    """A multi-node parallel job. An array job, which is a sweep, has other variables."""
    if raw("AWS_BATCH_JOB_NUM_NODES") in ("", "1"):
        return None
    return read_placement(
        "AWS Batch", rank="AWS_BATCH_JOB_NODE_INDEX", size="AWS_BATCH_JOB_NUM_NODES"
    )


def skypilot() -> Placement | None:
    if raw("SKYPILOT_NUM_NODES") in ("", "1"):
        return None
    return read_placement(
        "SkyPilot",
        rank="SKYPILOT_NODE_RANK",
        size="SKYPILOT_NUM_NODES",
        job=("SKYPILOT_TASK_ID",),
        first_host="SKYPILOT_NODE_IPS",
    )


def kubernetes() -> Placement | None:
    """The pods of an indexed Job are named JOB-INDEX.SUBDOMAIN.…, if it has a subdomain."""
    if not are_set("JOB_COMPLETION_INDEX"):
        return None
    read = Variables("Kubernetes")
    rank = read.number("JOB_COMPLETION_INDEX")
    name = re.fullmatch(rf"([^.]+)-{rank.value}\.(.+)", _full_host_name())
    first = f"{name[1]}-0.{name[2]}" if name else None
    return Placement(
        launcher=read.launcher,
        rank=rank,
        size=None,
        job=Fact(f"Kubernetes {first}", "the pod's host name") if first else None,
        first_host=Fact(first, "the pod's host name") if first else None,
        may_be_sweep=first is None,
    )


def _full_host_name() -> str:
    """The kubelet writes it to the hosts file. `socket.getfqdn` might block on DNS."""
    name = socket.gethostname()
    with suppress(OSError):
        for line in _HOSTS_FILE.read_text(errors="replace").splitlines():
            for alias in line.partition("#")[0].split()[1:]:
                if alias.startswith(f"{name}."):
                    return alias
    return name
