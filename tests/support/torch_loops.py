"""One training script, as a plain loop and under `open_run`. Run as a program, it is one rank."""

import contextlib
import json
import os
import random
import signal
import sys
import threading
import time
from types import SimpleNamespace

import torch
from torch import nn
from torch.utils import data
from torch.utils.checkpoint import checkpoint

from support.processes import finish

DEFAULTS = {
    "samples": 100,  # With updates of 24, the last leaves one of three ranks without any.
    "batch": 8,
    "epochs": 3,
    "width": 8,  # From 800 on, the gradients are sent during the backward pass.
    "order": "generator",
    "workers": 0,
    "drop_last": False,
    "schedule": "cycle",
    "model": "plain",
    "ema": False,
    "scaler": False,
    "tokens": False,
    "skip": None,  # A sample whose batch the loop passes over.
    "events": [],  # Each is a rank, a step, a moment and an action.
    "options": {},
}
WIDE = 800


class Rows(data.Dataset):
    def __init__(self, count):
        self.x = torch.randn(count, 4, generator=torch.Generator().manual_seed(1)).double()

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index], self.x[index].sum().sin(), index


class Stream(data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return (self.rows[index] for index in range(len(self.rows)))


class Shuffler(data.Sampler):
    """As many written by hand, it shuffles its own list again and again."""

    def __init__(self, count):
        self.indices, self.dice = list(range(count)), random.Random(5)

    def __len__(self):
        return len(self.indices)

    def __iter__(self):
        self.dice.shuffle(self.indices)
        return iter(self.indices)


class Network(nn.Module):
    def __init__(self, width, kind):
        super().__init__()
        self.kind = kind
        self.first, self.last = nn.Linear(4, width), nn.Linear(width, 1)
        self.middle = nn.ModuleList([nn.Linear(width, width) for _ in range(3)])
        self.double()

    def forward(self, x, epoch):
        x = self.first(x)
        layers = {"unused": self.middle[: 2 + epoch % 2], "shared": [*self.middle] * 2}
        for layer in layers.get(self.kind, self.middle):
            is_recomputed = self.kind == "shared"
            x = (checkpoint(layer, x, use_reentrant=True) if is_recomputed else layer(x)).tanh()
        return self.last(x)[:, 0]


def make_loader(case, batch, rank=0, size=1):
    rows, seeded = Rows(case.samples), torch.Generator().manual_seed(2)
    options = {
        "generator": lambda: {"shuffle": True, "generator": seeded},
        "global": lambda: {"shuffle": True},
        "distributed": lambda: {"sampler": data.DistributedSampler(rows, size, rank, seed=3)},
        "weighted": lambda: {"sampler": data.WeightedRandomSampler(rows.x[:, 0].abs(), 100)},
        "own": lambda: {"sampler": Shuffler(len(rows))},
    }.get(case.order, dict)()
    rows = Stream(rows) if case.order == "stream" else rows
    return data.DataLoader(
        rows, batch, num_workers=case.workers, drop_last=case.drop_last, **options
    )


def make(case, seed):
    torch.manual_seed(seed)
    model = Network(case.width, case.model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1 / case.width)
    schedulers = torch.optim.lr_scheduler
    scheduler = {
        "cycle": lambda: schedulers.OneCycleLR(optimizer, 0.1 / case.width, 5 * case.epochs),
        "lambda": lambda: schedulers.LambdaLR(optimizer, lambda step: 1 / (1 + step)),
        "epoch": lambda: schedulers.LambdaLR(optimizer, lambda epoch: 0.5**epoch),
    }[case.schedule]()
    scaler = torch.amp.GradScaler("cpu", 2.0**8, growth_interval=2, enabled=case.scaler)
    ema = torch.optim.swa_utils.AveragedModel(model) if case.ema else None
    return model, optimizer, scheduler, scaler, ema


def loop(case, epochs, model, optimizer, loader, scheduler, scaler, ema, weigh, at):
    for epoch in epochs:
        if case.order == "distributed":
            loader.sampler.set_epoch(epoch)
        for x, y, indices in loader:
            at("forward")
            if case.skip is not None and case.skip in indices:
                continue
            optimizer.zero_grad()
            weights = (indices % 3 + 1 if case.tokens else torch.ones(len(x))).double()
            weigh(weights.sum())
            loss = ((model(x, epoch) - y).square() * weights).sum() / weights.sum()
            scaler.scale(loss).backward()
            at("clipping")
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
            at("stepped")
            if case.schedule != "epoch":
                scheduler.step()
            if ema is not None:
                ema.update_parameters(model)
            at("end")
        at("epilogue")
        if case.schedule == "epoch":
            scheduler.step()
    return {
        "model": model.state_dict(),
        "ema": ema and ema.state_dict(),
        "scale": scaler.get_scale(),
    }


def plainly(global_batch=24, **settings):
    """What one process ends with, which has never heard of nexus-trio."""
    case = SimpleNamespace(**DEFAULTS | settings | {"workers": 0})
    model, optimizer, scheduler, scaler, ema = make(case, 0)
    loader, nothing = make_loader(case, global_batch), lambda _: None
    parts = model, optimizer, loader, scheduler, scaler
    return loop(case, range(case.epochs), *parts, ema, nothing, nothing)


def elastically(**settings):
    from nexus_elastic.pytorch import open_run

    case, founder = SimpleNamespace(**DEFAULTS | settings), os.environ.get("NEXUS_TRIO_RANK")
    model, optimizer, scheduler, scaler, ema = make(case, 0 if founder in ("0", None) else 7)
    updates, events = [], [each[1:] for each in case.events if str(each[0]) == (founder or "0")]

    def at(moment):
        if moment == "end" and run.updated:
            updates.append(run.steps)
        for event in [each for each in events if each[0] <= run.steps and each[1] == moment]:
            events.remove(event)
            act(event[2], run)

    with open_run(state={"ema": ema} if ema else None, **case.options) as run:
        loader = make_loader(case, case.batch, run.rank, run.size)
        parts = run.prepare(model, optimizer, loader, scheduler, scaler)
        model.middle[0].weight.register_hook(lambda _: at("backward"))
        with contextlib.suppress(Caught):
            result = loop(case, run.epochs(case.epochs), *parts, ema, run.weigh, at)
            return result | {"updates": updates, "size": run.size}
    return None


class Caught(Exception):
    """The script catches this inside the block."""


def act(action, run):
    if isinstance(action, float):  # So many seconds later, wherever the script is by then.
        threading.Thread(target=lambda: (time.sleep(action), act("SIGKILL", run))).start()
    elif action.startswith("SIG"):
        signal.raise_signal(getattr(signal, action))
    elif action == "stop":
        run.request_stop()
    else:
        raise {"raise": KeyError, "catch": Caught, "exit": SystemExit}[action]()


class Job:
    """Ranks that are started by hand. Each that comes to the end leaves its result in a file."""

    def __init__(self, processes, address, size, under=None, **settings):
        self._processes, self._settings = processes, settings
        self._env = {"NEXUS_TRIO_RENDEZVOUS": address, "NEXUS_TRIO_SIZE": str(size)}
        self._env["OMP_NUM_THREADS"] = "1"
        self.ranks = []
        for rank in range(size):
            self.add({"NEXUS_TRIO_RANK": str(rank)}, under[rank] if under else ())

    def add(self, env=None, under=(), **settings):
        text = json.dumps(self._settings | settings)
        self.ranks.append(
            self._processes.start(__file__, text, env=self._env | (env or {}), under=under)
        )

    def finish(self, codes):
        """The results of those that have one. `codes` are the exit codes that must come."""
        self.ends = [finish(each) for each in self.ranks]
        assert [each.returncode for each in self.ends] == codes, [x.stderr for x in self.ends]
        paths = [self._processes.folder / f"result{each.pid}" for each in self.ranks]
        return [result for path in paths if path.exists() and (result := torch.load(path))]


def check_against(expected, *results):
    assert results
    for each in results:
        torch.testing.assert_close(each["model"], expected["model"], rtol=0, atol=1e-9)
        torch.testing.assert_close(each["ema"], expected["ema"], rtol=0, atol=1e-9)
        torch.testing.assert_close(each["model"], results[0]["model"], rtol=0, atol=0)
        assert each["scale"] == expected["scale"]


if __name__ == "__main__":
    os.sched_getaffinity = lambda _: range(64)  # With few cores the gradients are not streamed.
    torch.save(elastically(**json.loads(sys.argv[1])), f"result{os.getpid()}")
