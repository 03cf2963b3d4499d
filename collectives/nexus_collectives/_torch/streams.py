"""The order between a call and the caller's CUDA stream.

The world's thread works on a stream of its own. That waits for what the caller had queued when it
made the call, and the call is done only when that stream is. So its results are good on any stream.
"""

import torch
import trio

from nexus_trio import Communicator

from .work import Work


def order_after_caller(work: Work, device: torch.device) -> None:
    """For the caller's thread, once the steps are complete."""
    queued = torch.cuda.current_stream(device).record_event()
    steps = work.steps

    async def run(comm: Communicator) -> None:
        if torch.cuda.current_stream(device) == torch.cuda.default_stream(device):
            torch.cuda.set_stream(torch.cuda.Stream(device))  # It holds for this thread alone.
        stream = torch.cuda.current_stream(device)
        stream.wait_event(queued)
        try:
            for step in steps:
                await step(comm)
        finally:  # After a failure too, since the caller may then free its tensors.
            with trio.CancelScope(shield=True):
                await trio.to_thread.run_sync(stream.record_event().synchronize)

    work.steps = [run]
