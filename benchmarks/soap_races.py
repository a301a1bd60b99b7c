"""SOAP against pytorch_optimizer's."""

from functools import partial

import stepfuse
from stepfuse.bench.harness import OURS, Race
from stepfuse.bench.models import transformer_matrices

FREQUENCY = 10
MODELS = {
    "64-wide MLP": [(64, 2), (64,), *[(64, 64), (64,)] * 4, (1, 64), (1,)],
    "one 128-wide block": transformer_matrices(128, 1),
    "two 256-wide blocks": transformer_matrices(256, 2),
}


def whole_period(cls, params):
    """The median of single steps would leave out those that refresh the bases."""
    optimizer = cls(params, precondition_frequency=FREQUENCY)

    def steps():
        for _ in range(FREQUENCY):
            optimizer.step()

    return steps


def soap():
    import pytorch_optimizer

    classes = {OURS: stepfuse.SOAP, "pytorch_optimizer": pytorch_optimizer.SOAP}
    for model, shapes in MODELS.items():
        both = {label: partial(whole_period, cls) for label, cls in classes.items()}
        yield Race(f"SOAP, {FREQUENCY} steps", model, shapes, both)
