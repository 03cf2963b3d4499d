"""The order between a call and the caller's CUDA stream.

The world's thread works on a stream of its own. That waits for what the caller had queued when it
made the call, and the call is done only when that stream is. So its results are good on any stream.

A new thread is on GPU 0, and merely asking about an event there would cost a context on that GPU.
So each thread that has a part in a call first makes the call's GPU current.
"""

import torch
import trio

from nexus_trio import Communicator

from .work import Work

_NAP = 0.001


def order_after_caller(work: Work, device: torch.device) -> None:
    """For the caller's thread, once the steps are complete."""
    callers = torch.cuda.current_stream(device)
    queued = callers.record_event()
    steps = work.steps

    async def run(comm: Communicator) -> None:
        torch.cuda.set_device(device)
        if torch.cuda.current_stream(device) == torch.cuda.default_stream(device):
            torch.cuda.set_stream(torch.cuda.Stream(device))  # It holds for this thread alone.
        ours = torch.cuda.current_stream(device)
        ours.wait_event(queued)
        try:
            for step in steps:
                await step(comm)
        except BaseException:
            # A timeout must not wait for a stuck kernel. But the caller may now reuse its tensors.
            callers.wait_stream(ours)
            raise
        # The call has succeeded on the other ranks, and a message would be lost.
        with trio.CancelScope(shield=True):
            finished = ours.record_event()
            while not finished.query():  # noqa: ASYNC110 (A GPU can only be polled.)
                await trio.sleep(_NAP)

    work.steps = [run]
    work.gpu = device
