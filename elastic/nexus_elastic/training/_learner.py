"""The adapters of all that an update changes."""

from typing import Any, NamedTuple

from ._models.adapt import adapt_model, adapt_optimizer
from ._models.protocols import Model, Optimizer
from ._models.schedule import Schedule
from ._options import Options
from ._policies.gradients import GradientAverager
from ._policies.parameters import ParameterAverager
from ._policies.protocols import Averager
from ._policy import Local


class Learner(NamedTuple):
    model: Model
    optimizer: Optimizer
    schedule: Schedule
    averager: Averager


def adapt(module: Any, optimizer: Any, options: Options) -> Learner:
    model, policy = adapt_model(module), options.policy
    adapted = adapt_optimizer(optimizer, model, options)
    averager: Averager = (
        ParameterAverager(model, adapted, policy, bf16=options.bf16_wire)
        if isinstance(policy, Local)
        else GradientAverager(model, adapted, bf16=options.bf16_wire)
    )
    return Learner(model, adapted, Schedule(adapted, optimizer, options), averager)
