"""The page, as one file that loads nothing."""

import base64
import hashlib
from importlib.resources import files
from string import Template

import msgspec
from plotly.offline import get_plotlyjs

from .view import View


def encode(view: View) -> bytes:
    """The page has the rates, and needs no totals, which grow with the square of the ranks."""
    ranks = [msgspec.structs.replace(each, bytes_sent=[]) for each in view.status.ranks]
    status = msgspec.structs.replace(view.status, ranks=ranks)
    return msgspec.json.encode(msgspec.structs.replace(view, status=status))


def build_page(view: View | None = None) -> str:
    """Without a `view`, the page asks its server for one every second.

    Its policy lets only these two scripts run, so no text in a view could become one.
    """
    html, style, script = (
        files(__package__).joinpath(f"page.{each}").read_text("utf-8")
        for each in ("html", "css", "js")
    )
    charts = get_plotlyjs()
    hashes = " ".join(f"'sha256-{_hash(each)}'" for each in (charts, script))
    policy = f"default-src 'none'; script-src {hashes}; style-src 'unsafe-inline'; img-src data:"
    return Template(html).substitute(
        policy=policy if view else f"{policy}; connect-src 'self'",
        style=style,
        view=encode(view).decode().replace("<", "\\u003c") if view else "null",
        charts=charts,
        script=script,
    )


def _hash(script: str) -> str:
    return base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
