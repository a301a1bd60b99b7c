"""PyTorch optimizers, each written once and compiled to fused CPU and GPU kernels."""

from torch.optim import lr_scheduler as lr_scheduler
from torch.optim import swa_utils as swa_utils

from stepfuse import functional as functional
from stepfuse import ops as ops
from stepfuse.clipping import clip_grad_norm_ as clip_grad_norm_
from stepfuse.optimizer import Optimizer as Optimizer
from stepfuse.optimizers.adadelta import Adadelta as Adadelta
from stepfuse.optimizers.adafactor import Adafactor as Adafactor
from stepfuse.optimizers.adagrad import Adagrad as Adagrad
from stepfuse.optimizers.adam import Adam as Adam
from stepfuse.optimizers.adamax import Adamax as Adamax
from stepfuse.optimizers.adamw import AdamW as AdamW
from stepfuse.optimizers.asgd import ASGD as ASGD
from stepfuse.optimizers.lamb import LAMB as LAMB
from stepfuse.optimizers.lars import LARS as LARS
from stepfuse.optimizers.lion import Lion as Lion
from stepfuse.optimizers.muon import Muon as Muon
from stepfuse.optimizers.muon_groups import muon_groups as muon_groups
from stepfuse.optimizers.nadam import NAdam as NAdam
from stepfuse.optimizers.radam import RAdam as RAdam
from stepfuse.optimizers.rmsprop import RMSprop as RMSprop
from stepfuse.optimizers.rprop import Rprop as Rprop
from stepfuse.optimizers.sgd import SGD as SGD
from stepfuse.optimizers.sparse_adam import SparseAdam as SparseAdam
from stepfuse.wrappers import unwrap as unwrap

__version__ = "0.1.0"
