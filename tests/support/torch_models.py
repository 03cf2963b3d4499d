"""A small PyTorch model for the tests of training, and the loop of one plain process."""

from support.lazy import nn, torch
from support.models import order, points

OPTIMIZERS = {
    "sgd": lambda model: torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9),
    "adam": lambda model: torch.optim.Adam(model.parameters(), lr=0.01),
}


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1)).double()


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
