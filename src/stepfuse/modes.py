"""Optimizers that train at one point and are evaluated at another."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import StateDict

from stepfuse.inheritance import uncompiled
from stepfuse.optimizer import Optimizer
from stepfuse.runtime import TRAIN_MODE
from stepfuse.selection import params_of
from stepfuse.storage.formats import REMAINDERS
from stepfuse.tensors.shards import local

_TRAINED = "trained_weights"


def _parts(param: Tensor, state: Mapping[str, Any]) -> list[Tensor]:
    """The local tensors that make up a master weight."""
    return [local(each).detach() for each in (param, *(state[key] for key in REMAINDERS if key in state))]


def _checksum(weight: Tensor) -> Tensor:
    """Version counters miss writes through `.data`, and a second copy would cost as much as the first."""
    flat = weight.resolve_conj().contiguous().view(-1)
    # Running sums weigh each word by its place, so a permutation shows too.
    return flat.as_strided(flat.shape, (1,)).view(torch.int16 if flat.itemsize == 2 else torch.int32).cumsum(0).sum()


def _is_unchanged(parts: list[Tensor], kept: list[Tensor]) -> bool:
    """`kept` is the checksum of what eval() made of a parameter, and then its parts from before."""
    now, before = ([(each.shape, each.dtype) for each in tensors] for tensors in (parts, kept[1:]))
    return now == before and not parts[0].is_meta and int(_checksum(parts[0])) == int(kept[0])


class ModalOptimizer(Optimizer):
    """The base for a rule with the actions "eval" and "train". It starts in train mode, and steps only there."""

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        param_group[TRAIN_MODE] = self.param_groups[0].get(TRAIN_MODE, True)

    def eval(self) -> None:
        """Put the weights to evaluate or save into the parameters. A copy of the others is kept until `train()`."""
        if self.param_groups[0][TRAIN_MODE]:
            self._leave_training()

    def train(self) -> None:
        """Put the weights to train back: exactly, where nothing has changed or been loaded since `eval()`."""
        if not self.param_groups[0][TRAIN_MODE]:
            self._resume_training()

    @uncompiled
    def _leave_training(self) -> None:
        stepped = {param: state for param, state in self.state.items() if state and isinstance(param, Tensor)}
        copies = {param: [each.clone() for each in _parts(param, state)] for param, state in stepped.items()}
        self._runtime.act(self, "eval")
        self._set_mode(False)
        self._runtime.trained = {param: [_checksum(local(param).detach()), *parts] for param, parts in copies.items()}

    @uncompiled
    def _resume_training(self) -> None:
        kept = self._runtime.trained
        parts = {param: _parts(param, self.state.get(param, {})) for param in kept}
        unchanged = {param: each for param, each in parts.items() if _is_unchanged(each, kept[param])}
        self._runtime.act(self, "train", skipped=unchanged)
        if unchanged:
            copies = [copy for param in unchanged for copy in kept[param][1:]]
            torch._foreach_copy_([part for each in unchanged.values() for part in each], copies)
        self._runtime.trained = {}
        self._set_mode(True)

    def _set_mode(self, is_training: bool) -> None:
        zero = self._zero and self._zero()
        for group in (*self.param_groups, *(zero.param_groups if zero else ())):
            group[TRAIN_MODE] = is_training
        if zero:  # each rank has changed only its own parameters
            zero._sync_params()

    def state_dict(self) -> StateDict:
        """In eval mode it has the kept weights too, so that training resumes exactly."""
        saved, trained = super().state_dict(), self._runtime.trained
        if trained:
            saved[_TRAINED] = {at: trained[p] for at, p in enumerate(params_of(self.param_groups)) if p in trained}
        return saved

    def load_state_dict(self, state_dict: StateDict) -> None:
        kept, params = state_dict.get(_TRAINED, {}), enumerate(params_of(self.param_groups))
        trained = {param: [each.clone() for each in kept[at]] for at, param in params if at in kept}
        super().load_state_dict(state_dict)
        self._runtime.trained = trained
