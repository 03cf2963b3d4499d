"""A small PyTorch model for the tests of training, and the loop of one plain process."""

import functools
from collections import OrderedDict

from support.lazy import nn, torch
from support.models import order, points

OPTIMIZERS = {
    "sgd": lambda model: torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9),
    "adam": lambda model: torch.optim.Adam(model.parameters(), lr=0.01),
}
SCALERS = {
    "none": lambda: None,
    "enabled": lambda: torch.amp.GradScaler("cpu", init_scale=256),
    "disabled": lambda: torch.amp.GradScaler("cpu", enabled=False),
}


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1)).double()


@functools.cache
def _warm_layer():
    class Warm(nn.Linear):
        """Its output grows with the batches that it has seen, and is cut to the largest so far."""

        def __init__(self, *sizes):
            super().__init__(*sizes)
            self.seen = 0
            self.register_buffer("peak", torch.zeros(()))

        def forward(self, x):
            if self.training:
                self.seen += 1
                self.peak = torch.maximum(self.peak, x.detach().abs().max())
            return super().forward(x / (1 + self.peak)) * min(1, self.seen / 8)

        def get_extra_state(self):
            return {"seen": self.seen}

        def set_extra_state(self, state):
            self.seen = state["seen"]

    return Warm


def stateful_network():
    torch.manual_seed(0)
    body = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.3))
    return nn.Sequential(OrderedDict(body=body, warm=_warm_layer()(8, 1))).double()


def _checkpointed(model):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model[0] = checkpoint_wrapper(model[0])
    return model


def _compiled(model):
    """The wrapper is that of `torch.compile`. To compile for each rank would take minutes."""
    compiled = torch.compile(model, backend="eager")
    compiled.forward = model.forward
    return compiled


def _renaming(model):
    def rename(state, old, new):
        for key in list(state):
            state[new + key.removeprefix(old)] = state.pop(key)

    model.register_state_dict_post_hook(lambda _, state, *rest: rename(state, "", "v2/"))
    model.register_load_state_dict_pre_hook(lambda _, state, *rest: rename(state, "v2/", ""))
    return model


WRAPPERS = {
    "plain": lambda model: model,
    "compiled": _compiled,
    "checkpointed": _checkpointed,
    "renaming": _renaming,
}


def samples(size):
    return [(torch.tensor(x), torch.tensor([y])) for x, y in points(size)]


def squared_error(model, data):
    return nn.functional.mse_loss(model(data[0]), data[1])


def plain_loop(model, optimizer, dataset, batch_size, epochs, scheduler=None, max_norm=None):
    for epoch in range(epochs):
        sampler = order(0, epoch, len(dataset))
        for data in torch.utils.data.DataLoader(dataset, batch_size, sampler=sampler):
            optimizer.zero_grad()
            squared_error(model, data).backward()
            if max_norm is not None:
                nn.utils.clip_grad_norm_(model.parameters(), max_norm)
            optimizer.step()
            if scheduler is not None:
                scheduler.step()
