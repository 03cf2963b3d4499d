"""PyTorch's own parallelism runs on the backend, unchanged."""

# ruff: noqa: F821 (The ranks' functions see the prelude of torch_ranks.py.)

import pytest

from support import ROOT
from support.lazy import torch
from support.marks import exhaustive
from support.processes import finish
from support.torch_ranks import ENV, check_ranks


@pytest.mark.parametrize("size", [2, exhaustive(3)])
def test_an_unchanged_ddp_script_ends_with_gloos_weights(processes, size):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    script = [f"--nproc-per-node={size}", ROOT / "tests/collectives/torch/ddp_script.py"]
    for backend in ("nexus", "gloo"):
        result = finish(processes.start(*torchrun, *script, backend, processes.folder, env=ENV))
        assert result.returncode == 0, result.stderr
    # Two numbers have one sum. With three, the order of adding shows in float64's last bits.
    tolerance = 0 if size == 2 else 1e-10
    for rank in range(size):
        ours, theirs = (torch.load(processes.folder / f"{b}{rank}.pt") for b in ("nexus", "gloo"))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)


def test_gradients_travel_during_the_backward_pass_and_fsdp_gives_ddps_weights(processes):
    def main():
        import threading

        from torch.distributed import checkpoint
        from torch.distributed.checkpoint import state_dict
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        from torch.nn.parallel import DistributedDataParallel

        def network():
            torch.manual_seed(0)
            return torch.nn.Sequential(*[torch.nn.Linear(64, 64) for _ in range(4)])

        def train(model, steps, on_input_gradient=lambda gradient: None):
            optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
            for step in steps:
                x = torch.full((2, 64), rank + step / 2, requires_grad=True)
                x.register_hook(on_input_gradient)
                optimizer.zero_grad()
                model(x).square().mean().backward()
                optimizer.step()

        arrived = threading.Event()

        def reduce_bucket(state, bucket):
            future = dist.all_reduce(bucket.buffer().div_(size), async_op=True).get_future()
            return future.then(lambda done: (arrived.set(), done.value()[0])[1])

        def hold_backward(gradient):
            assert arrived.wait(30), "no bucket arrived while the backward pass was running"

        init()
        ddp = DistributedDataParallel(network(), bucket_cap_mb=0.01)
        ddp.register_comm_hook(None, reduce_bucket)
        train(ddp, [0, 1])  # It has one bucket until it has seen the order of the gradients.
        arrived.clear()
        train(ddp, [2], hold_backward)

        sharded = fully_shard(network(), mesh=init_device_mesh("cpu", (size,)))
        train(sharded, [0, 1, 2])
        whole = [each.full_tensor() for each in sharded.parameters()]
        torch.testing.assert_close(whole, list(ddp.parameters()))

        # Both of these ask the group for its kinds of device.
        saved = {"model": sharded.state_dict()}
        checkpoint.async_save(saved, checkpoint_id="saved").result()
        loaded = {"model": network().state_dict()}
        checkpoint.load(loaded, checkpoint_id="saved")
        copy = fully_shard(network(), mesh=init_device_mesh("cpu", (size,)))
        options = state_dict.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        state_dict.set_model_state_dict(copy, {} if rank else loaded["model"], options=options)
        torch.testing.assert_close([each.full_tensor() for each in copy.parameters()], whole)
        dist.destroy_process_group()

    check_ranks(processes, 2, main)
