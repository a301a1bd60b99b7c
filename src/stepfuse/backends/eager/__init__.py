"""The back end of torch operations: for devices without kernels, autograd, tracers and tensor subclasses."""

from stepfuse.backends.eager.runner import EagerRunner as EagerRunner
from stepfuse.backends.eager.runner import ObservedRunner as ObservedRunner
