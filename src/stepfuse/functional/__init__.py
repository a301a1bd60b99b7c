"""The optimizers as functions on lists of tensors, with the signatures of torch's functional forms."""

from stepfuse.functional.adagrad_family import adadelta, adafactor, adagrad, rmsprop
from stepfuse.functional.adam_family import adam, adamax, adamw, lamb, nadam, radam, sparse_adam
from stepfuse.functional.any_rule import apply_rule
from stepfuse.functional.momentum_family import asgd, lars, lion, muon, rprop, sgd

__all__ = [
    "adadelta", "adafactor", "adagrad", "adam", "adamax", "adamw", "apply_rule", "asgd", "lamb", "lars", "lion", "muon",
    "nadam", "radam", "rmsprop", "rprop", "sgd", "sparse_adam",
]  # fmt: skip
