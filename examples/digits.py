"""Trains a small network on scikit-learn's handwritten digits, and loses a rank on the way.

    nexus-trio run -n 4 --min 3 examples/digits.py --kill

Every update covers 60 samples whoever is there, so the weights are those of one calm process.
It needs no PyTorch: the model and the optimizer are plain numpy.
"""

import argparse
import functools
import os
import signal
from typing import Any

import numpy as np
import trio
from numpy.typing import NDArray
from sklearn.datasets import load_digits

from nexus_elastic.training import StepOutcome, Sync, Worker, train

Floats = NDArray[np.float64]

SAMPLES, EPOCHS, BATCH = 1440, 30, 60


class Digits:
    def __init__(self) -> None:
        images, labels = load_digits(return_X_y=True)
        order = np.random.default_rng(0).permutation(len(labels))
        self.images, self.labels = images[order] / 16, labels[order]

    def __len__(self) -> int:
        return SAMPLES  # The rest are held out.

    def get_batch(self, indices: list[int]) -> tuple[Any, ...]:
        return self.images[indices], self.labels[indices], indices

    def accuracy(self, model: "Network") -> float:
        guesses = model.forward(self.images[SAMPLES:])[1].argmax(axis=1)
        return float(np.mean(guesses == self.labels[SAMPLES:]))


class Network:
    """`tally` has no part in it. It is trained like a weight, to count each sample's updates."""

    def __init__(self, seed: int = 0) -> None:
        rng = np.random.default_rng(seed)
        shapes = {"w1": (64, 64), "b1": (64,), "w2": (64, 10), "b2": (10,)}
        self.params = {name: rng.normal(0, 0.1, shape) for name, shape in shapes.items()}
        self.params["tally"] = np.zeros(SAMPLES)
        self.grads: dict[str, Floats] = {}

    def forward(self, images: Floats) -> tuple[Floats, Floats]:
        hidden = np.tanh(images @ self.params["w1"] + self.params["b1"])
        return hidden, hidden @ self.params["w2"] + self.params["b2"]

    def loss(self, batch: tuple[Any, ...]) -> float:
        """Return the mean cross-entropy, and leave its gradient in `grads`."""
        images, labels, indices = batch
        hidden, logits = self.forward(images)
        odds = np.exp(logits - logits.max(axis=1, keepdims=True))
        chances, truth = odds / odds.sum(axis=1, keepdims=True), np.eye(10)[labels]
        error = (chances - truth) / len(labels)
        back = (error @ self.params["w2"].T) * (1 - hidden**2)
        self.grads.update(w1=images.T @ back, b1=back.sum(0), w2=hidden.T @ error, b2=error.sum(0))
        self.grads["tally"] = np.bincount(indices, minlength=SAMPLES) / len(labels)
        return float(-np.log(chances[truth == 1]).mean())


class Momentum:
    def __init__(self, model: Network) -> None:
        self.model = model
        self.velocity = {name: np.zeros_like(each) for name, each in model.params.items()}
        del self.velocity["tally"]

    def step(self) -> None:
        params, grads = self.model.params, self.model.grads
        for name in self.velocity:
            self.velocity[name] = 0.9 * self.velocity[name] + grads[name]
            params[name] -= 0.1 * self.velocity[name]
        params["tally"] += BATCH * grads["tally"]

    def state_dict(self) -> dict[str, Floats]:
        return self.velocity

    def load_state_dict(self, state: dict[str, Floats]) -> None:
        self.velocity = state


async def main(kill: bool, save: str | None) -> None:
    digits, model, ranks = Digits(), Network(), []

    def on_step(worker: Worker, outcome: StepOutcome) -> None:
        ranks.append(worker.comm.rank)
        if kill and ranks[0] == 0 and worker.steps == worker.total_steps // 2 + 5:
            print(f"rank 0 kills itself in the middle of epoch {EPOCHS // 2 + 1}", flush=True)
            os.kill(os.getpid(), signal.SIGKILL)

    state = await train(
        model,
        Momentum(model),
        digits,
        Network.loss,
        epochs=EPOCHS,
        policy=Sync(global_batch=BATCH),
        evaluate=digits.accuracy,
        on_step=on_step,
    )
    tally, accuracy = state.params["tally"], state.evaluations[EPOCHS - 1]
    least, most = tally.min(), tally.max()
    times = f"exactly {most:g}" if least == most else f"between {least:g} and {most:g}"
    print(
        f"finished as rank {ranks[-1]}: each of {SAMPLES:,} samples counted {times} "
        f"time{'' if most == 1 else 's'}; accuracy on held-out digits {accuracy:.1%}"
    )
    if save and ranks[-1] == 0:
        np.savez(save, **state.params)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train on the handwritten digits.")
    parser.add_argument("--kill", action="store_true", help="send rank 0 a SIGKILL halfway")
    parser.add_argument("--save", metavar="FILE.npz", help="where rank 0 writes the weights")
    trio.run(functools.partial(main, **vars(parser.parse_args())))
