"""Settings: from arguments, else from our own variables, else from the launcher."""

import difflib
import os
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import attrs

from .._addresses import LOOPBACK, join_address, split_address
from .._errors import ConfigError
from . import parsers
from .detect import Fact, Placement, detect_launcher, rendezvous_for
from .installed import DEFAULT_TRANSPORTS, installed_transports, transport_name
from .units import parse_byte_count, parse_seconds

PREFIX = "NEXUS_TRIO_"


def variable(field: str) -> str:
    """The text of a field's variable, which is empty if it is not set."""
    return os.environ.get(PREFIX + field.upper(), "").strip()


def _setting(parse: Callable[[Any], object], default: object = None, secret: bool = False) -> Any:
    """A field that falls back on its variable, then on `default`, and that `parse` checks."""

    def convert(value: object, field: "attrs.Attribute[object]") -> object:
        source = f"Config.{field.name}"
        if value is None:
            source = PREFIX + field.name.upper()
            if not (value := variable(field.name)):
                return default
        try:
            return parse(value)
        except (TypeError, ValueError) as error:
            shown = "" if secret else f" = {value!r}"
            raise ConfigError(f"{source}{shown} is not valid: {error}") from None

    converter = attrs.Converter(convert, takes_field=True)
    return attrs.field(default=None, converter=converter, repr=not secret)


@attrs.frozen(kw_only=True, init=False)
class Config:
    """The settings of one rank.

    A field that is not given comes from the variable ``NEXUS_TRIO_<FIELD>``, or else from the
    launcher (torchrun, mpiexec, srun and others), or else takes its default. A bad value raises
    `ConfigError`. A time may have units, as in ``500ms`` or ``1h30m``, and so may a size, as in
    ``64MiB``.

    Attributes:
        rendezvous: ``host:port`` or ``quic://host:port`` where ranks meet; several with commas.
        job: A name for the job. Ranks pass over a rendezvous that has another.
        size: The number of ranks.
        rank: This rank. Without one, ranks are given in order of arrival.
        detect: Whether to take what is not given from the variables of another launcher.
        key: The cluster's secret. Without one, the user's key file is read.
        encrypt: Whether links are encrypted. By default, those between hosts are.
        transports: Names or classes, in order of preference.
        listen: ``host`` or ``host:port`` on which transports listen.
        advertise: ``host`` or ``host:port`` that peers are told in its place; several with commas.
        paths: Links between hosts are striped over these: interfaces or subnets, with commas,
            or a number of connections.
        monitor: Whether this rank answers ``nexus-trio status``, or else the first port to try for
            that.
        topology: ``full_mesh``, ``k_regular:K`` or ``hypercube``: who has links to whom.
        timeout: Seconds that start-up or a collective may go without progress.
        unreachable_timeout: Seconds until a host that does not answer has failed.
        stall_timeout: Seconds until a live but silent process has failed.
        max_unread: Bytes that each peer may send before this rank receives them.
    """

    rendezvous: str | None = _setting(parsers.parse_rendezvous)
    job: str | None = _setting(parsers.parse_text)
    size: int | None = _setting(parsers.parse_whole_number(1))
    rank: int | None = _setting(parsers.parse_whole_number(0))
    detect: bool = _setting(parsers.parse_switch, True)
    key: str | None = _setting(parsers.parse_key, secret=True)
    encrypt: bool | None = _setting(parsers.parse_switch)
    transports: tuple[str | type, ...] = _setting(parsers.parse_transports, DEFAULT_TRANSPORTS)
    listen: str | None = _setting(parsers.parse_address)
    advertise: str | None = _setting(parsers.parse_addresses)
    paths: str | None = _setting(parsers.parse_paths)
    monitor: bool | int = _setting(parsers.parse_monitor, True)
    topology: str = _setting(parsers.parse_topology, "full_mesh")
    timeout: float = _setting(parse_seconds, 600.0)
    unreachable_timeout: float = _setting(parse_seconds, 10.0)
    stall_timeout: float = _setting(parse_seconds, 300.0)
    max_unread: int = _setting(parse_byte_count, 16 * 2**20)

    # Written out for type checkers, since it takes more types than the fields have.
    def __init__(
        self,
        *,
        rendezvous: str | None = None,
        job: str | None = None,
        size: int | None = None,
        rank: int | None = None,
        detect: bool | None = None,
        key: str | None = None,
        encrypt: bool | None = None,
        transports: str | type | Sequence[str | type] | None = None,
        listen: str | None = None,
        advertise: str | None = None,
        paths: int | str | Sequence[str] | None = None,
        monitor: bool | int | None = None,
        topology: str | None = None,
        timeout: float | str | timedelta | None = None,
        unreachable_timeout: float | str | timedelta | None = None,
        stall_timeout: float | str | timedelta | None = None,
        max_unread: int | str | None = None,
    ) -> None:
        given = locals()
        self.__attrs_init__(**{name: given[name] for name in attrs.fields_dict(Config)})

    def __attrs_post_init__(self) -> None:
        if self.detect:
            self._fill_in_from_launcher()
        if self.size is not None and self.rank is not None and self.rank >= self.size:
            raise ConfigError(
                f"rank {self.rank} does not exist in a world of size {self.size}: ranks count "
                f"from 0. Check {PREFIX}RANK and {PREFIX}SIZE."
            )
        self._warn_of_unknown_variables()

    def _fill_in_from_launcher(self) -> None:
        given = {name: getattr(self, name) for name in _FROM_LAUNCHER}
        if (placement := _placement(given)) is None:
            return
        for name, fact in _facts(placement, given).items():
            object.__setattr__(self, name, fact.value)
        offset = placement.local_rank.value if placement.local_rank else 0
        for name in ("listen", "advertise"):  # All ranks of a host inherit the same variables.
            value = getattr(self, name)
            if value == ",".join(parsers.split_list(variable(name))):
                object.__setattr__(self, name, shift_ports(value, offset))

    def _warn_of_unknown_variables(self) -> None:
        known = [PREFIX + field.name.upper() for field in attrs.fields(Config)]
        unknown = [name for name in os.environ if name.startswith(PREFIX) and name not in known]
        if not unknown:
            return
        owners = [
            *map(transport_name, self.transports),
            *DEFAULT_TRANSPORTS,
            *installed_transports(),
        ]
        owned = tuple(f"{PREFIX}{owner.upper().replace('-', '_')}_" for owner in owners)
        for name in unknown:
            if not name.startswith(owned):
                close = difflib.get_close_matches(name, known, n=1, cutoff=0.85)
                hint = f" Did you mean {close[0]}?" if close else ""
                # No caller is at fault, and from one place it is shown once.
                warnings.warn(f"{name} is not a setting, and is ignored.{hint}", stacklevel=1)


_FROM_LAUNCHER = ("rendezvous", "job", "size", "rank")


def _placement(given: dict[str, Any]) -> Placement | None:
    """What the launcher says, unless the `given` settings describe another world than its job."""
    if given["size"] == 1 or (given["rendezvous"] is not None and given["rank"] is not None):
        return None
    if (placement := detect_launcher()) is None:
        return None
    if placement.size is not None:
        return placement if given["size"] in (None, placement.size.value) else None
    # The processes of a sweep are independent, unless the user says that they form a world.
    return placement if given["size"] or given["rendezvous"] or not placement.may_be_sweep else None


def _facts(placement: Placement, given: dict[str, Any]) -> dict[str, Fact[Any]]:
    """The settings that are not `given`, as far as they follow from `placement`."""
    facts: dict[str, Fact[Any] | None] = {"size": placement.size, "rank": placement.rank}
    size = placement.size.value if placement.size else given["size"]
    if size != 1:
        facts["job"] = placement.job
        job = given["job"] or (placement.job and placement.job.value)
        host, here = placement.first_host, placement.local_size
        if here and here.value == size:
            host = Fact(LOOPBACK, here.source)
        # If no process knows its rank, none would open the rendezvous.
        has_rank = placement.rank is not None or given["rank"] is not None
        if job and host and has_rank and given["rendezvous"] is None:
            try:
                facts["rendezvous"] = Fact(
                    parsers.parse_rendezvous(rendezvous_for(job, host.value)), host.source
                )
            except ValueError:
                raise ConfigError(
                    f"under {placement.launcher}, {host.source} gives {host.value!r}, which is "
                    f"not a host. Set {PREFIX}RENDEZVOUS to a free port on rank 0's host."
                ) from None
    return {name: fact for name, fact in facts.items() if fact and given[name] is None}


def check_launcher(config: Config) -> None:
    """Raise `ConfigError` if a launcher has started others too, and `config` cannot find them.

    `Config` does not raise this itself, since such a process may still call `run_local`.
    """
    if not config.detect or config.rendezvous is not None:
        return
    placement = _placement({name: getattr(config, name) for name in _FROM_LAUNCHER})
    if placement is None:
        return
    wanted = [f"{PREFIX}RENDEZVOUS to a free host:port on rank 0's host"]
    if config.size is None or config.rank is None:  # A rendezvous and a rank set a launcher aside.
        wanted.append(f"{PREFIX}SIZE to the number of processes")
    if config.rank is None:
        wanted.append(f"{PREFIX}RANK to each one's number, from 0")
    clues = ", ".join(f"{f.source} gives {f.value}" for f in (placement.rank, placement.size) if f)
    raise ConfigError(
        f"{placement.launcher} has started this process{f' ({clues})' if clues else ''}, but does "
        f"not tell it how to meet the others. To form a world, set {', and '.join(wanted)}. To run "
        f"each process by itself, set {PREFIX}SIZE=1."
    )


def shift_ports(addresses: str, offset: int) -> str:
    """Ranks on one host cannot share a fixed port, so they take consecutive ones."""
    shifted = []
    for address in addresses.split(","):
        host, port = split_address(address)
        if port and port + offset > 65535:
            raise ConfigError(
                f"each process on a host takes the next port after {address}, and port "
                f"{port + offset} does not exist. Lower {PREFIX}LISTEN and {PREFIX}ADVERTISE."
            )
        shifted.append(join_address(host, port + offset) if port else address)
    return ",".join(shifted)


def setting_sources() -> dict[str, str]:
    """Where each field of ``Config()`` would come from now, in words. Bad values do not raise."""
    sources = {
        name: PREFIX + name.upper() if variable(name) else "default"
        for name in attrs.fields_dict(Config)
    }
    given: dict[str, Any] = {name: variable(name) or None for name in _FROM_LAUNCHER}
    with suppress(ConfigError, ValueError):
        given["size"] = given["size"] and int(given["size"])
        if (
            parsers.parse_switch(variable("detect") or True)
            and (placement := _placement(given)) is not None
        ):
            for name, fact in _facts(placement, given).items():
                sources[name] = f"{placement.launcher} ({fact.source})"
    return sources


def resolve_config(config: object) -> Config:
    """The `config` argument of a public function, with its default filled in."""
    if config is None:
        return Config()
    if not isinstance(config, Config):
        raise TypeError(f"config must be a nexus_trio.Config, not {type(config).__name__}")
    return config
