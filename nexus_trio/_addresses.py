"""Network addresses as users write them: ``host``, ``host:port`` and ``[::1]:port``."""

import re

_ADDRESS = re.compile(r"(?:\[(?P<ipv6>[\w:.%-]+)\]|(?P<name>[\w.-]+))(?::(?P<port>[0-9]+))?")

LOOPBACK = "127.0.0.1"


def split_address(address: str) -> tuple[str, int]:
    """Return the host and the port, which is 0 if there is none. Raises `ValueError`."""
    match = _ADDRESS.fullmatch(address)
    if match is None:
        raise ValueError("expected host:port, with an IPv6 host in brackets")
    port = int(match["port"] or 0)
    if port > 65535:
        raise ValueError("a port is at most 65535")
    host = match["ipv6"] or match["name"]
    host.encode("idna")  # Refuses an empty or overlong label now, and not when it is looked up.
    return host, port


def join_address(host: str, port: int) -> str:
    """The inverse of `split_address`."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_scheme(address: str) -> tuple[str | None, str]:
    """Return the transport that ``quic://host:port`` names, if one is named, and the rest."""
    scheme, found, rest = address.partition("://")
    if found and not re.fullmatch(r"[\w-]+", scheme):
        raise ValueError("expected the name of a transport before ://")
    return (scheme, rest) if found else (None, address)
