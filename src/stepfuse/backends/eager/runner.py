"""Choosing how torch's operations run a program."""

from __future__ import annotations

import torch

from stepfuse.backends.eager.tensorwise import TensorwiseRunner


class EagerRunner(TensorwiseRunner):
    @staticmethod
    def scalar_device(device: torch.device) -> torch.device:
        return torch.device("cpu")


class ObservedRunner(EagerRunner):
    pass
