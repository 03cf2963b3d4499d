"""An ordinary DistributedDataParallel script, for torchrun. It knows nothing of this project.

It trains in several ways on the backend that it is given, and saves each rank's weights.
"""

import contextlib
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset


class Net(nn.Module):
    def __init__(self, sparse):
        super().__init__()
        self.words = nn.Embedding(20, 16, sparse=sparse)
        self.body = nn.Sequential(nn.Linear(16, 64), nn.BatchNorm1d(64), nn.Tanh())
        self.sometimes = nn.Linear(64, 64)
        self.head = nn.Linear(64, 4)

    def forward(self, x, words, detour):
        hidden = self.body(x + self.words(words))
        return self.head(self.sometimes(hidden) if detour else hidden)


def train(*, uneven=False, unused=False, sparse=False, workers=0, hook=None, **options):
    rank = dist.get_rank()
    torch.manual_seed(rank)  # DDP must bring the ranks' weights together.
    count = 8 * (6 + 2 * rank * uneven)
    data = TensorDataset(
        torch.randn(count, 16).double(), torch.randint(20, (count,)), torch.randint(4, (count,))
    )
    model = DistributedDataParallel(Net(sparse).double(), find_unused_parameters=unused, **options)
    if hook is not None:
        model.register_comm_hook(*hook)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        with model.join(enable=uneven):
            for step, (x, words, y) in enumerate(DataLoader(data, 8, num_workers=workers)):
                syncs = step % 2 == 1
                with contextlib.nullcontext() if syncs else model.no_sync():
                    detour = not unused or (step // 2 + rank) % 3 == 0
                    nn.functional.cross_entropy(model(x, words, detour), y).backward()
                if syncs:
                    optimizer.step()
                    optimizer.zero_grad()
    return model.module.state_dict()


def main(backend, folder):
    dist.init_process_group(backend)
    power = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=1)
    results = {
        "all": train(uneven=True, unused=True, workers=2, bucket_cap_mb=0.01),
        "views": train(gradient_as_bucket_view=True, bucket_cap_mb=0.01),
        "sparse": train(sparse=True),
        "hook": train(hook=(None, default_hooks.allreduce_hook), bucket_cap_mb=0.01),
        "waiting hook": train(hook=(power, powerSGD_hook.powerSGD_hook)),
    }
    torch.save(results, f"{folder}/{backend}{dist.get_rank()}.pt")
    if backend == "gloo":
        # A hook's callback holds the group. If one of Gloo's threads is the last to let go of it,
        # that thread joins itself and the process aborts. So the reference is never torn down.
        os._exit(0)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
