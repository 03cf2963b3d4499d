"""Chooses the adapters. PyTorch is imported only if the program has done so."""

from typing import Any

from nexus_trio._internal import is_instance

from .._checks import check_methods
from .._options import Options
from .numpy import NumpyModel, NumpyOptimizer
from .protocols import Model, Optimizer


def adapt_model(module: Any) -> Model:
    if not is_instance(module, "torch.nn", "Module"):
        return NumpyModel(module)
    from .torch_model import TorchModel

    return TorchModel(module)


def adapt_optimizer(optimizer: Any, model: Model, options: Options) -> Optimizer:
    check_methods("optimizer", optimizer, "step", "state_dict", "load_state_dict")
    if isinstance(model, NumpyModel):
        return NumpyOptimizer(optimizer, model, options)
    from .torch_model import TorchModel
    from .torch_optimizer import TorchOptimizer

    assert isinstance(model, TorchModel)
    return TorchOptimizer(optimizer, model, options)
