"""The optimizers as functions on lists of tensors, with the signatures of torch's functional forms."""

from stepfuse.optimizers.adadelta import adadelta as adadelta
from stepfuse.optimizers.adafactor import adafactor as adafactor
from stepfuse.optimizers.adagrad import adagrad as adagrad
from stepfuse.optimizers.adam import adam as adam
from stepfuse.optimizers.adamax import adamax as adamax
from stepfuse.optimizers.adamw import adamw as adamw
from stepfuse.optimizers.asgd import asgd as asgd
from stepfuse.optimizers.lamb import lamb as lamb
from stepfuse.optimizers.lars import lars as lars
from stepfuse.optimizers.lion import lion as lion
from stepfuse.optimizers.muon import muon as muon
from stepfuse.optimizers.nadam import nadam as nadam
from stepfuse.optimizers.radam import radam as radam
from stepfuse.optimizers.rmsprop import rmsprop as rmsprop
from stepfuse.optimizers.rprop import rprop as rprop
from stepfuse.optimizers.sgd import sgd as sgd
from stepfuse.optimizers.sparse_adam import sparse_adam as sparse_adam
