"""``nexus-trio run``."""

import os
import sys
from pathlib import Path

import click
import trio

from .._config.registry import load_transports
from .._config.settings import PREFIX, Config, variable
from .._launcher.guest import find_job
from .._launcher.job import Job, python_command, signals_to_forward
from .._launcher.layout import Layout
from .._launcher.remote.hostfile import read_hostfile
from .._launcher.remote.messages import Task
from .options import Time
from .remote import hostfile_options, run_on_hosts, shared_settings

_RESTARTS = 10


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("-n", "per_host", type=click.IntRange(min=1), help="Ranks on this host, or on each.")
@hostfile_options
@click.option(
    "-x",
    "exported",
    metavar="NAME[=VALUE]",
    multiple=True,
    help="Pass a variable on to the hosts of --hostfile. Ours go by themselves.",
)
@click.option("--join", metavar="ADDRESS", help="Add the ranks to an elastic job that is running.")
@click.option(
    "--hosts",
    type=click.IntRange(min=1),
    help="Hosts in the job. Run this command on each of them.  [default: 1]",
)
@click.option("--host-rank", type=click.IntRange(min=0), help="This host's number, from 0.")
@click.option("--rendezvous", metavar="HOST:PORT", help="Where ranks meet: a free port on host 0.")
@click.option(
    "--min",
    "minimum",
    type=click.IntRange(min=1),
    help="Let ranks die while this many remain on all hosts.  [default: all]",
)
@click.option("--respawn", is_flag=True, help="Replace a rank that dies with a joiner.")
@click.option(
    "--max-restarts",
    type=click.IntRange(min=0),
    help=f"The most replacements that this host starts.  [default: {_RESTARTS}]",
)
@click.option("--transports", metavar="LIST", help="Transports, in order of preference.")
@click.option(
    "--grace",
    type=Time(zero=True),
    help="How long ranks get to end, after a signal or a failure, before they are killed.  "
    "[default: 3 s, and 5 minutes more for training that has a save_path]",
)
@click.option("--no-prefix", is_flag=True, help="Do not put the rank before each line of output.")
@click.option("-m", "module", is_flag=True, help="Run a module, as python -m does.")
@click.argument("script")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def run(
    per_host: int | None,
    hostfile: Path | None,
    ssh: str | None,
    python: str | None,
    exported: tuple[str, ...],
    join: str | None,
    hosts: int | None,
    host_rank: int | None,
    rendezvous: str | None,
    minimum: int | None,
    respawn: bool,
    max_restarts: int | None,
    transports: str | None,
    grace: float | None,
    no_prefix: bool,
    module: bool,
    script: str,
    args: tuple[str, ...],
) -> None:
    """Run SCRIPT on several ranks, here or on many hosts. Everything after SCRIPT goes to it."""
    _refuse_beside("--hostfile", hostfile, join=join, hosts=hosts, host_rank=host_rank)
    _refuse_beside("--join", join, hosts=hosts, host_rank=host_rank, rendezvous=rendezvous)
    if hostfile is None and (ssh or python or exported):
        raise click.UsageError("--ssh, --python and -x need --hostfile")
    if max_restarts is None:
        max_restarts = _RESTARTS if respawn else 0
    elif not respawn:
        raise click.UsageError("--max-restarts needs --respawn")
    if hostfile is not None:
        listed = read_hostfile(hostfile, per_host)
        _check_minimum(minimum, sum(each.slots for each in listed))
        variables = shared_settings() | dict(map(_variable, exported))
        variables |= {f"{PREFIX}TRANSPORTS": transports} if transports else {}
        program = script, list(args), module, os.getcwd(), variables
        task = Task(*program, minimum, max_restarts, grace, prefix=not no_prefix)
        sys.exit(run_on_hosts(listed, task, ssh, python, rendezvous or variable("rendezvous")))
    if per_host is None:
        raise click.UsageError("give the number of ranks with -n, or else --hostfile")
    size = per_host * (hosts or 1)
    if rendezvous is None and (size > per_host or not _describes_another_job(size)):
        rendezvous = variable("rendezvous") or None
    config = _launcher_config(hosts, host_rank, rendezvous, transports)
    _check_minimum(minimum, size)
    if not module and not Path(script).exists():
        raise click.BadParameter(f"there is no file {script!r}", param_hint="SCRIPT")
    load_transports(config)
    layout, invitation = Layout((per_host,) * (hosts or 1), host_rank or 0), None
    if join is not None:
        invitation = trio.run(find_job, join.strip(), config)
        config, layout = invitation.config, Layout((invitation.members, per_host), 1)
        for caution in invitation.cautions(per_host, args):
            click.echo(f"nexus-trio: {caution}", err=True)
    job = Job(
        python_command(script, args, is_module=module),
        config,
        layout,
        minimum=minimum or (size if invitation is None else 1),
        restarts=max_restarts,
        on_loopback=rendezvous is None,
        grace=grace,
        prefix=not no_prefix,
        invitation=invitation,
    )
    trio.run(_run_with_signals, job)
    sys.exit(job.exit_code)


def _refuse_beside(option: str, value: object, **others: object) -> None:
    for name, other in others.items():
        if value is not None and other is not None:
            raise click.UsageError(f"{option} and --{name.replace('_', '-')} exclude each other")


def _check_minimum(minimum: int | None, size: int) -> None:
    if minimum is not None and minimum > size:
        raise click.BadParameter(f"{minimum} is more than the {size} ranks", param_hint="--min")


def _variable(text: str) -> tuple[str, str]:
    name, has_value, value = text.partition("=")
    if not name or not (has_value or name in os.environ):
        raise click.BadParameter(f"there is no variable {name!r} here", param_hint="-x")
    return name, value if has_value else os.environ[name]


def _describes_another_job(size: int) -> bool:
    """Whether the variables do, as they will if one of its ranks has started this launcher."""
    return bool(variable("rank")) or variable("size") not in ("", str(size))


def _launcher_config(
    hosts: int | None, host_rank: int | None, rendezvous: str | None, transports: str | None
) -> Config:
    """A bad setting is reported once, here, and not by every rank."""
    if hosts is None and host_rank is not None:
        raise click.UsageError("--host-rank needs --hosts, the number of hosts")
    hosts = hosts or 1
    if hosts > 1 and (host_rank is None or rendezvous is None):
        raise click.UsageError(
            "--hosts needs --host-rank, which differs on each host, and --rendezvous, which is "
            "host 0's address and a free port there"
        )
    if host_rank is not None and host_rank >= hosts:
        raise click.BadParameter(
            f"{host_rank} is not below --hosts {hosts}: hosts count from 0",
            param_hint="--host-rank",
        )
    return Config(size=hosts, rank=host_rank or 0, rendezvous=rendezvous, transports=transports)


async def _run_with_signals(job: Job) -> None:
    with trio.open_signal_receiver(*signals_to_forward()) as signals:
        await job.run(signals)
