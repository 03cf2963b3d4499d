"""Small numpy models for the tests of training, and the cooperative loop around them."""

import json
import re

import numpy as np
import trio

from nexus_elastic.training import open_worker
from nexus_trio.testing import open_simulation


class SGD:
    def __init__(self, model, lr=0.1, momentum=0.0):
        self.model, self.lr, self.momentum = model, lr, momentum
        self.velocity = {name: np.zeros_like(each) for name, each in model.params.items()}
        self.steps = 0

    def step(self):
        self.steps += 1
        for name, param in self.model.params.items():
            self.velocity[name] = self.momentum * self.velocity[name] + self.model.grads[name]
            param -= self.lr * self.velocity[name]

    def state_dict(self):
        return {"velocity": self.velocity, "lr": self.lr}

    def load_state_dict(self, state):
        self.velocity, self.lr = state["velocity"], state["lr"]


class Model:
    def __init__(self, buffers=(), **params):
        self.params = {name: np.array(value, float) for name, value in params.items()}
        self.buffers = dict(buffers)
        self.grads = {}


def linear(seed=0):
    return Model(weight=np.random.default_rng(seed).normal(size=3), bias=0.0)


def points(size):
    x = np.random.default_rng(1).normal(size=(size, 3))
    return list(zip(x, x @ [1.0, -2.0, 0.5] + np.sin(5 * x[:, 0]), strict=True))


def squared_error(model, data):
    x, y = data
    error = x @ model.params["weight"] + model.params["bias"] - y
    model.grads.update(weight=2 * error @ x / len(y), bias=2 * error.mean())
    return np.mean(error**2)


def order(seed, epoch, size):
    """The documented permutation."""
    return np.random.RandomState([seed, 0, epoch]).permutation(size).tolist()


def plain_loop(size, batch_size, epochs, momentum=0.9):
    """What one process learns of `points`, without any code of ours."""
    model, data = linear(), points(size)
    optimizer = SGD(model, momentum=momentum)
    for epoch in range(epochs):
        indices = order(0, epoch, size)
        for start in range(0, size, batch_size):
            batch = [data[index] for index in indices[start : start + batch_size]]
            squared_error(model, [np.array(column) for column in zip(*batch, strict=True)])
            optimizer.step()
    return model.params


def assert_close(params, expected, atol=1e-12):
    assert params.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(params[name], expected[name], rtol=0, atol=atol)


async def fit(model, optimizer, dataset, loss_fn, *, pause=lambda worker: 0, after=None, **options):
    """`pause` gives the time that a batch takes. `after` sees the worker and each outcome."""
    async with open_worker(model, optimizer, dataset, **options) as worker:
        while await worker.next_plan():
            while batch := await worker.next_batch():
                await trio.sleep(pause(worker))
                outcome = await worker.step(loss_fn(model, batch.data))
                if after is not None:
                    after(worker, outcome)
        return await worker.finish()


async def fit_points(size=24, dataset=None, **options):
    model = linear()
    optimizer = SGD(model, momentum=0.9)
    return await fit(model, optimizer, dataset or points(size), squared_error, **options)


def succeeded(results):
    for each in results:
        if isinstance(each, BaseException):
            raise each
    return results


async def simulate(ranks, main, plan=lambda sim: None, *, seed=0, hosts=None):
    """The results of one simulated job, for a test that runs several. `plan` adds its faults."""
    async with open_simulation(seed) as sim:
        plan(sim)
        return await sim.run(ranks, main, hosts=hosts)


def stop_at(step):
    """For `on_step` and `after`."""
    return lambda worker, _: worker.steps == step and worker.request_stop()


def saved_samples(folder):
    return sorted(int(each.stem.partition("-")[2]) for each in folder.glob("checkpoint-*"))


def read_metrics(path, event=None):
    """`int` refuses NaN and Infinity, which JSON lacks."""
    entries = [json.loads(line, parse_constant=int) for line in path.read_text().splitlines()]
    return [each for each in entries if event in (None, each["event"])]


def failed(results, error, words):
    """Assert that each is such an error, and return the first."""
    for each in results:
        assert isinstance(each, error) and re.search(words, str(each)), repr(each)
    return results[0]
