"""PyTorch optimizers, each written once and compiled to fused CPU and GPU kernels."""

import sys

import torch
from torch.optim import LBFGS, lr_scheduler, swa_utils

from stepfuse import functional, ops
from stepfuse import nn as nn  # not in __all__, where it would hide the `nn` that users import from torch
from stepfuse.clipping import clip_grad_norm_
from stepfuse.namespace import register_submodules
from stepfuse.optimizer import Optimizer
from stepfuse.optimizers.adadelta import Adadelta
from stepfuse.optimizers.adafactor import Adafactor
from stepfuse.optimizers.adagrad import Adagrad
from stepfuse.optimizers.adam import Adam
from stepfuse.optimizers.adamax import Adamax
from stepfuse.optimizers.adamw import AdamW
from stepfuse.optimizers.adan import Adan
from stepfuse.optimizers.ademamix import AdEMAMix
from stepfuse.optimizers.adopt import ADOPT
from stepfuse.optimizers.asgd import ASGD
from stepfuse.optimizers.came import CAME
from stepfuse.optimizers.lamb import LAMB
from stepfuse.optimizers.lars import LARS
from stepfuse.optimizers.lion import Lion
from stepfuse.optimizers.muon import Muon
from stepfuse.optimizers.muon_groups import muon_groups
from stepfuse.optimizers.nadam import NAdam
from stepfuse.optimizers.prodigy import Prodigy
from stepfuse.optimizers.radam import RAdam
from stepfuse.optimizers.rmsprop import RMSprop
from stepfuse.optimizers.rowwise_adagrad import RowwiseAdagrad
from stepfuse.optimizers.rprop import Rprop
from stepfuse.optimizers.schedule_free import AdamWScheduleFree, RAdamScheduleFree, SGDScheduleFree
from stepfuse.optimizers.sgd import SGD
from stepfuse.optimizers.soap import SOAP
from stepfuse.optimizers.sparse_adam import SparseAdam
from stepfuse.optimizers.stable_adamw import StableAdamW
from stepfuse.trainer import use_in_trainer
from stepfuse.wrappers import unwrap

__version__ = "0.1.0"
__all__ = [
    "ADOPT", "ASGD", "CAME", "LAMB", "LARS", "LBFGS", "SGD", "SOAP", "AdEMAMix", "Adadelta", "Adafactor", "Adagrad",
    "Adam", "AdamW", "AdamWScheduleFree", "Adamax", "Adan", "Lion", "Muon", "NAdam", "Optimizer", "Prodigy", "RAdam",
    "RAdamScheduleFree", "RMSprop", "RowwiseAdagrad", "Rprop", "SGDScheduleFree", "SparseAdam", "StableAdamW",
    "clip_grad_norm_", "functional", "lr_scheduler", "muon_groups", "ops", "swa_utils", "unwrap", "use_in_trainer",
]  # fmt: skip

# Whatever else this release of torch exports.
globals().update({name: getattr(torch.optim, name) for name in torch.optim.__all__ if name not in __all__})
__all__ += [name for name in torch.optim.__all__ if name not in __all__]
register_submodules(sys.modules[__name__])
