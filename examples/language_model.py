"""Trains a small language model on text files, through a preemption.

    pip install torch
    nexus-trio run -n 2 examples/language_model.py --preempt 60   # It saves, and exits with 143.
    nexus-trio run -n 3 examples/language_model.py                # It goes on, and stops early.

The model predicts the next byte. Each file is a shard, and the last one is held out. By default
they are some modules of Python's standard library.
"""

import argparse
import email
import functools
import os
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import trio
from torch import nn
from torch.optim import swa_utils

from nexus_elastic.training import Shards, Sync, Update, Validation, Worker, load_weights, train

CONTEXT, WIDTH = 48, 96


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, WIDTH)
        self.memory = nn.GRU(WIDTH, WIDTH, batch_first=True)
        self.head = nn.Sequential(nn.Dropout(0.1), nn.Linear(WIDTH, 256))

    def forward(self, text: torch.Tensor) -> Any:
        return self.head(self.memory(self.embedding(text))[0])


def read_windows(path: Path) -> Iterator[torch.Tensor]:
    with path.open("rb") as file:
        while len(window := file.read(CONTEXT + 1)) > CONTEXT:
            yield torch.tensor(list(window))


def surprise(model: nn.Module, windows: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(model(windows[:, :-1]).mT, windows[:, 1:])


def with_average(model: nn.Module) -> nn.Module:
    return swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9))


def continue_text(model: nn.Module, start: bytes) -> str:
    text = list(start)
    with torch.no_grad():
        for _ in range(40):
            text.append(int(model(torch.tensor([text]))[0, -1].argmax()))
    return bytes(text).decode(errors="replace")


async def main(files: list[Path], folder: Path, preempt: int | None) -> None:
    torch.manual_seed(0)
    model = LanguageModel()
    ema = with_average(model).eval()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    ranks = [0]

    def on_update(worker: Worker, update: Update) -> None:
        ema.update_parameters(model)
        ranks[0] = worker.comm.rank
        if worker.comm.rank == 0 and update.step % 25 == 0:
            print(f"step {update.step}: loss {update.loss:.3f}, rate {update.lr[0]:g}", flush=True)
        if update.step == preempt:
            os.kill(os.getpid(), signal.SIGTERM)  # As a cloud does before it takes a machine back.

    state = await train(
        model,
        optimizer,
        Shards(files[:-1], read_windows),
        surprise,
        max_steps=2000,
        policy=Sync(global_batch=48),
        max_grad_norm=1.0,
        scheduler=torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0),
        state={"ema": ema},
        on_update=on_update,
        validation=Validation(
            Shards(files[-1:], read_windows),
            lambda model, windows: surprise(ema, windows),
            every=25,
            patience=2,
            min_delta=0.05,
        ),
        save_path=folder,
    )
    if ranks[0] == 0 and state.best is not None:
        load_weights(best := with_average(LanguageModel()).eval(), folder, best=True, state="ema")
        how = "stopped early" if state.stopped_early else "ended"
        print(
            f"{how} after {len(state.validations)} validations; the best was at step "
            f"{state.best.steps}, with a held-out loss of {state.best.metrics['loss']:.3f}"
        )
        print(f"it writes: {continue_text(best, b'    def ')!r}")


if __name__ == "__main__":
    modules = sorted(Path(email.__file__).parent.glob("[a-z]*.py"))
    parser = argparse.ArgumentParser(description="Train a language model on text files.")
    parser.add_argument("files", nargs="*", type=Path, default=modules, help="two or more")
    parser.add_argument("--folder", type=Path, default="checkpoints", help="where it is saved")
    parser.add_argument("--preempt", type=int, metavar="STEP", help="send SIGTERM after this step")
    trio.run(functools.partial(main, **vars(parser.parse_args())))
