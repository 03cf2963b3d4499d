"""Data-parallel training by hand, with nothing but collectives, on scikit-learn's digits.

    nexus-trio run -n 4 examples/gradients.py

Each rank computes the gradient of its share of every batch, and one all-reduce adds them up. So the
ranks hold the same weights throughout, and those are the weights that one process would reach.
"""

import argparse
import sys

import numpy as np
import trio
from numpy.typing import NDArray
from sklearn.datasets import load_digits

from nexus_collectives import TopK, all_reduce, all_reduce_compressed, broadcast
from nexus_trio import Communicator, open_world

Floats = NDArray[np.float64]
Labels = NDArray[np.int64]

SHAPES = ((64, 64), (64,), (64, 10), (10,))
EPOCHS, BATCH, RATE, MOMENTUM = 30, 64, 0.1, 0.9


def layers(flat: Floats) -> list[Floats]:
    """All parameters live in one array, so that one call moves them. These are views of it."""
    ends = np.cumsum([np.prod(shape) for shape in SHAPES])
    return [part.reshape(shape) for part, shape in zip(np.split(flat, ends), SHAPES, strict=False)]


def forward(weights: Floats, images: Floats) -> tuple[Floats, Floats]:
    w1, b1, w2, b2 = layers(weights)
    hidden = np.tanh(images @ w1 + b1)
    return hidden, hidden @ w2 + b2


def summed_gradient(weights: Floats, images: Floats, labels: Labels) -> Floats:
    """Of the cross-entropy. A sum and not a mean, so that unequal shares weigh what they should."""
    hidden, logits = forward(weights, images)
    error = np.exp(logits - logits.max(axis=1, keepdims=True))
    error /= error.sum(axis=1, keepdims=True)
    error[np.arange(len(labels)), labels] -= 1
    back = (error @ layers(weights)[2].T) * (1 - hidden**2)
    parts = (images.T @ back, back.sum(axis=0), hidden.T @ error, error.sum(axis=0))
    return np.concatenate([part.ravel() for part in parts])


async def train(
    comm: Communicator,
    images: Floats,
    labels: Labels,
    *,
    progress: bool,
    top_k: float | None = None,
) -> Floats:
    size = sum(int(np.prod(shape)) for shape in SHAPES)
    weights = np.random.default_rng(comm.rank).normal(0, 0.1, size)
    await broadcast(comm, weights)
    compressor = None if top_k is None else TopK(top_k)
    velocity = np.zeros_like(weights)
    shuffler = np.random.default_rng(1)  # The same on every rank.
    for epoch in range(1, EPOCHS + 1):
        order = shuffler.permutation(len(labels))
        for start in range(0, len(order), BATCH):
            batch = order[start : start + BATCH]
            share = batch[comm.rank :: comm.size]
            gradient = summed_gradient(weights, images[share], labels[share])
            if compressor is None:
                await all_reduce(comm, gradient)
            else:
                await all_reduce_compressed(comm, gradient, compressor)
            velocity = MOMENTUM * velocity + gradient / len(batch)
            weights -= RATE * velocity
        if progress:
            bar = "#" * epoch + "." * (EPOCHS - epoch)
            print(f"\repoch {epoch:2}/{EPOCHS} [{bar}]", end="", file=sys.stderr, flush=True)
    if progress:
        print(file=sys.stderr)
    return weights


async def main(save: str | None, top_k: float | None) -> None:
    images, labels = load_digits(return_X_y=True)
    images /= 16
    held_out, training = np.split(np.random.default_rng(0).permutation(len(labels)), [360])

    async with open_world() as comm:
        first = comm.rank == 0
        weights = await train(comm, images[training], labels[training], progress=first, top_k=top_k)
        if not first:
            return
        guesses = forward(weights, images[held_out])[1].argmax(axis=1)
        accuracy = np.mean(guesses == labels[held_out])
        print(f"accuracy on {len(held_out)} held-out digits: {accuracy:.1%}")
        print(f"rank 0 sent {sum(peer.bytes_sent for peer in comm.stats().values()):,} bytes")
        if save:
            np.save(save, weights)
        if comm.size > 1 and top_k is None:
            alone = comm.subgroup([0])
            reference = await train(alone, images[training], labels[training], progress=False)
            difference = np.abs(weights - reference).max()
            print(f"weights from {comm.size} ranks and from 1 differ by at most {difference:.1e}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train on the handwritten digits.")
    parser.add_argument("--save", metavar="FILE.npy", help="where rank 0 writes the weights")
    parser.add_argument("--top-k", type=float, help="send only this fraction of each gradient")
    arguments = parser.parse_args()
    trio.run(main, arguments.save, arguments.top_k)
