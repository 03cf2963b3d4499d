"""Takes a replacement past the runs that were over before it started, with their true results."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from nexus_trio import Config, PeerFailed
from nexus_trio._internal import keep_result, keeps_results, recall_result

from ._run import Run


async def leave_result(run: Run, config: Config | None) -> None:
    if keeps_results():
        with suppress(TypeError, ValueError):  # A state that no joiner could get either.
            await keep_result(config, run.state_dict())


@asynccontextmanager
async def catching_up(run: Run, config: Config | None) -> AsyncIterator[None]:
    """If the job has gone on to a later run, load what this one ended with, if that was kept. The
    error then has a `_result`."""
    try:
        yield
    except PeerFailed as error:
        if error.kind == "late" and (state := await recall_result(config)) is not None:
            run.load_state_dict(state)
            vars(error)["_result"] = run.result()
        raise
