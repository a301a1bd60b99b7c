"""SOAP against pytorch_optimizer's."""

from functools import partial

import stepfuse
from stepfuse.bench.harness import OURS, Race
from stepfuse.bench.models import transformer_matrices


def mlp(width, layers):
    """From two coordinates to one value, as in a physics-informed network."""
    return [(width, 2), (width,), *[(width, width), (width,)] * layers, (1, width), (1,)]


FREQUENCY = 10
MODELS = {
    "64-wide MLP": mlp(64, 4),
    "64-wide MLP, 8 layers": mlp(64, 8),
    "one 128-wide block": transformer_matrices(128, 1),
    "one 256-wide block": transformer_matrices(256, 1),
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
