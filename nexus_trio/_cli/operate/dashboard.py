"""``nexus-trio dashboard``."""

import secrets
import signal
import socket
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import quote

import click
import trio

from ..._addresses import LOOPBACK
from ..._dashboard.recorded import read_metrics
from ..._dashboard.view import Follower, View
from ..._operator.observer import Observer
from .target import EPILOG, address_argument, open_observer, timeout_option

_LIBRARIES = ("hypercorn", "plotly", "prometheus_client", "starlette")
_SHORTEST_TOKEN = 16


@click.command(epilog=f"{EPILOG} It may also be a file that training's `metrics_path` has written.")
@address_argument
@timeout_option
@click.option("--port", type=click.IntRange(0, 65535), help="On loopback.  [default: any]")
@click.option(
    "--token-file",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Take the token from this file, as Prometheus does.  [default: a new token]",
)
@click.option(
    "--save",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="Serve nothing, and write the page to this file: for a running job, when that ends.",
)
def dashboard(
    address: str | None,
    timeout: float,
    port: int | None,
    token_file: Path | None,
    save: Path | None,
) -> None:
    """Serve a live page about a running job, and its metrics for Prometheus."""
    if missing := [name for name in _LIBRARIES if find_spec(name) is None]:
        raise click.ClickException(
            f"the dashboard needs {', '.join(missing)}: pip install 'nexus-trio[dashboard]'"
        )
    is_file = address is not None and (Path(address).is_file() or address.endswith(".jsonl"))
    if save is not None:
        _check_target(save, Path(address) if address and is_file else None)
    source = read_metrics(Path(address)) if address and is_file else open_observer(address, timeout)
    if save is None:
        trio.run(_serve, source, port or 0, _token(token_file))
        return
    from ..._dashboard.page import build_page

    view = source if isinstance(source, View) else trio.run(_follow_to_the_end, source)
    try:
        save.write_text(build_page(view), "utf-8")
    except OSError as error:
        raise click.ClickException(f"{save} cannot be written: {error.strerror}") from None
    click.echo(f"Saved {save}")


def _check_target(save: Path, source: Path | None) -> None:
    """Now, and not when the job has ended."""
    if not save.parent.is_dir():
        raise click.BadParameter(f"there is no folder {save.parent}", param_hint="--save")
    if save.suffix == ".jsonl" or (source and save.resolve() == source.resolve()):
        raise click.BadParameter(
            "it is the page to write. The file of metrics goes in ADDRESS's place.",
            param_hint="--save",
        )


def _token(file: Path | None) -> str:
    token = file.read_text("utf-8-sig", "replace").strip() if file else secrets.token_urlsafe(24)
    if len(token) < _SHORTEST_TOKEN or not (token.isascii() and token.isprintable()):
        raise click.BadParameter(
            f"a token is one line of at least {_SHORTEST_TOKEN} ASCII characters",
            param_hint="--token-file",
        )
    return token


async def _follow(
    observer: Observer, nursery: trio.Nursery, on_end: Callable[[], None]
) -> Follower:
    follower = Follower(observer, await observer.survey(with_history=True))
    nursery.start_soon(follower.follow, on_end)
    return follower


async def _follow_to_the_end(observer: Observer) -> View:
    async with trio.open_nursery() as nursery:
        follower = await _follow(observer, nursery, nursery.cancel_scope.cancel)
        await _until_signal("Following the job until it ends. Ctrl-C saves what there is by then.")
        nursery.cancel_scope.cancel()
    return follower.view


async def _serve(source: View | Observer, port: int, token: str) -> None:
    from ..._dashboard.server import serve

    try:
        listener = socket.create_server((LOOPBACK, port))
    except OSError as error:
        raise click.ClickException(f"port {port} cannot be used: {error.strerror}") from None
    with listener:
        async with trio.open_nursery() as nursery:
            if isinstance(source, View):
                nursery.start_soon(serve, listener, token, lambda: source)
            else:
                follower = await _follow(source, nursery, lambda: click.echo("The job has ended."))
                nursery.start_soon(serve, listener, token, lambda: follower.view)
            url = f"http://{LOOPBACK}:{listener.getsockname()[1]}/?token={quote(token, '')}"
            await _until_signal(f"Open {url}")
            nursery.cancel_scope.cancel()


async def _until_signal(greeting: str) -> None:
    with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        click.echo(greeting)
        await anext(signals)
