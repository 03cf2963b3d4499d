"""Reports the settings in force and the transports that work, and says what is wrong."""

import math
import platform
import sys
import warnings
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import attrs
import click
import trio
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from ..._compiled import native
from ..._config.installed import (
    DEFAULT_TRANSPORTS,
    installed_transports,
    name_provider,
    transport_name,
)
from ..._config.settings import PREFIX, Config, setting_sources, variable
from ..._errors import ConfigError
from ..._launcher.remote.hostfile import read_hostfile
from ..._launcher.remote.messages import Task
from ..._security.key import cluster_key
from ..._startup.paths import find_paths
from ..remote import hostfile_options, run_on_hosts, shared_settings
from ..tables import show
from .probe import Finding, probe

_PROBES_AT_ONCE = 4


@click.command()
@click.option("--transports", metavar="LIST", help="Try only these, and fail unless all work.")
@click.option(
    "--seconds",
    type=click.FloatRange(min=0, min_open=True),
    default=30.0,
    show_default=True,
    help="The longest that one transport's self-test, or a wait for a host, may take.",
)
@hostfile_options
def doctor(
    transports: str | None,
    seconds: float,
    hostfile: Path | None,
    ssh: str | None,
    python: str | None,
) -> None:
    """Show the settings, and try each transport on loopback. Or try some hosts and their links."""
    if math.isnan(seconds):
        raise click.BadParameter("nan is not a time", param_hint="--seconds")
    if hostfile is not None:
        listed = read_hostfile(hostfile)
        click.echo(f"Ranks: {', '.join(f'{each.slots} on {each}' for each in listed)}\n")
        hosts = [attrs.evolve(each, slots=1) for each in listed]
        own = {"TIMEOUT": str(seconds), "TOPOLOGY": "full_mesh", "TRANSPORTS": transports}
        own["MONITOR"] = None if Config().monitor else "1"
        settings = shared_settings() | {PREFIX + name: x for name, x in own.items() if x}
        task = Task(f"{__package__}.links", is_module=True, environment=settings, prefix=False)
        sys.exit(run_on_hosts(hosts, task, ssh, python, variable("rendezvous")))
    if ssh or python:
        raise click.UsageError("--ssh and --python need --hostfile")
    libraries = ", ".join(f"{name} {version(name)}" for name in ("nexus-trio", "trio", "numpy"))
    click.echo(f"{libraries}, Python {platform.python_version()}, {platform.platform()}")
    if native is None:
        click.echo(
            "Warning: the C modules are not built, so calls are several times slower. Install a C "
            "compiler, and then nexus-trio."
        )

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        config = Config(transports=transports)
    sources = setting_sources() | ({"transports": "--transports"} if transports else {})
    _print_table("Settings", [(name, _show(config, name), sources[name]) for name in sources])
    for warning in caught:
        click.echo(f"Warning: {warning.message}")

    wanted = [transport_name(each) for each in config.transports]
    installed = installed_transports()
    others = [] if transports else sorted(installed.keys() - wanted)
    findings = trio.run(_probe_all, wanted + others, seconds)
    rows = []
    for name, finding in findings.items():
        detail = finding.reason or f"from {name_provider(installed[name][0])}"
        if finding.verdict == "works" and name in others:
            detail += "; used only if it is named in the setting `transports`"
        rows.append((name, finding.verdict, detail))
    _print_table("Transports", rows)

    problems = _check_settings(config)
    problems += _check_transports(config, {name: findings[name] for name in wanted})
    if problems:
        raise click.ClickException("\n".join(problems))
    usable = [name for name in wanted if findings[name].verdict == "works"]
    click.echo(f"\nA job here can use: {', '.join(usable)}")


async def _probe_all(names: list[str], seconds: float) -> dict[str, Finding]:
    findings = {}
    limiter = trio.CapacityLimiter(_PROBES_AT_ONCE)

    async def run(name: str) -> None:
        async with limiter:
            findings[name] = await probe(name, seconds)

    async with trio.open_nursery() as nursery:
        for name in names:
            nursery.start_soon(run, name)
    return {name: findings[name] for name in names}


def _check_settings(config: Config) -> list[str]:
    try:
        find_paths(config.paths, "0.0.0.0")
        if config.rendezvous is not None:  # Otherwise no job reads the key file.
            cluster_key(config)
    except ConfigError as error:
        return [str(error)]
    return []


def _check_transports(config: Config, wanted: dict[str, Finding]) -> list[str]:
    """What would stop a job: it skips only those of the default transports that it cannot use."""
    named = config.transports != DEFAULT_TRANSPORTS
    problems = [
        f"transport {name!r} cannot be used: {finding.reason}"
        for name, finding in wanted.items()
        if finding.verdict == "misconfigured" or (named and finding.verdict != "works")
    ]
    if not problems and all(finding.verdict != "works" for finding in wanted.values()):
        problems.append("none of the default transports works here")
    return problems


def _show(config: Config, name: str) -> str:
    value = getattr(config, name)
    if value is None:
        return "-"
    if not attrs.fields_dict(Config)[name].repr:
        return "(secret)"
    if isinstance(value, tuple):
        return ",".join(map(transport_name, value))
    return f"{value:g}" if isinstance(value, float) else str(value)


def _print_table(title: str, rows: Sequence[tuple[str, str, str]]) -> None:
    table = Table.grid(Column(), Column(overflow="fold"), Column(overflow="fold"), padding=(0, 2))
    for row in rows:
        table.add_row(*row)
    show(Text(f"\n{title}", "bold"), Padding.indent(table, 2))
