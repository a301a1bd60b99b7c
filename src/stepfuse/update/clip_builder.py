"""The one program of `clip_grad_norm_`."""

from __future__ import annotations

import math
from functools import cache
from types import MappingProxyType

from stepfuse.graph.hyperparameters import Hyperparameters
from stepfuse.graph.nodes import GRAD
from stepfuse.graph.stages import program
from stepfuse.storage.formats import Nearest, Plain
from stepfuse.update.gradient import clip_factor, norm_of_all
from stepfuse.update.update import Choices, ProgramVariant, Update, UpdateBuilder


class ClipBuilder(UpdateBuilder):
    """Sum the squares, then scale if that changes anything. Sparse values are scaled afterwards, by torch."""

    fallbacks = MappingProxyType({"max_norm": 1.0, "error_if_nonfinite": False})

    def build(self, choices: Choices, variant: ProgramVariant) -> Update:
        return Update() if variant.gradient == "none" else _build(choices, variant)


@cache
def _build(choices: Choices, variant: ProgramVariant) -> Update:
    hp, sparse = Hyperparameters(dict(choices)), variant.gradient == "sparse"
    stored = (Nearest if variant.grad_dtype.itemsize < 4 else Plain)(GRAD, variant.grad_dtype)
    total_norm = norm_of_all(stored.decode())
    factor = clip_factor(hp.max_norm, total_norm)
    active = (factor != 1) & (total_norm < math.inf) if hp.error_if_nonfinite else factor != 1
    stores = {} if sparse else {stored.slots[0]: stored.encode(stored.decode() * factor)[0].node}
    return Update(stored.slots, {"scale": program(stored.slots, stores, active.node, sparse=sparse)})
