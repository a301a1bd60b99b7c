"""Planning parameters, one at a time, under one set of choices."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Mapping
from itertools import accumulate
from numbers import Real
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from stepfuse.graph.nodes import COUNT_LIMIT
from stepfuse.plan.lookalikes import Lookalikes, plan_like
from stepfuse.plan.param_plan import ParamPlan, member_of, plan_param
from stepfuse.plan.recipe import ParamSignature, UpdateRecipe
from stepfuse.plan.settings import Settings
from stepfuse.tensors.inference import lasting_tensors
from stepfuse.tensors.meta import Refusal, TensorMeta, meta_of
from stepfuse.tensors.param_state import State
from stepfuse.tensors.shards import Sharding, is_dtensor, is_flattened_shard, local, placed_like
from stepfuse.tensors.state import borrow, fit, is_placed
from stepfuse.update.update import Choices, Occasion, UpdateBuilder

_STATE_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


class PlanConditions(NamedTuple):
    """What all plans of a step depend on, besides their own tensors."""

    choices: tuple[Choices, ...]
    sizes: tuple[int, ...]  # of the groups
    occasion: Occasion
    is_traced: bool


class ParamPlanner:
    """Makes plans, and keeps the last one of each parameter. Other conditions get another of these."""

    def __init__(self, builder: UpdateBuilder, conditions: PlanConditions, earlier: ParamPlanner | None = None) -> None:
        self._builder, self.conditions = builder, conditions
        self._ends = list(accumulate(conditions.sizes))
        self._recipes: WeakValueDictionary[ParamSignature, UpdateRecipe] = WeakValueDictionary()
        # By position, and by its complement for a parameter without a gradient.
        self.plans: dict[int, ParamPlan] = {}
        # The parameter and gradient that each position had under earlier conditions.
        self._earlier: dict[int, tuple[Any, ...]] = {}
        if earlier:
            self._earlier = earlier._earlier | {at: plan.recipe.signature[:2] for at, plan in earlier.plans.items()}
        lookalikes = {choices: Lookalikes() for choices in conditions.choices}
        self._lookalikes = [lookalikes[choices] for choices in conditions.choices]
        # The positions whose memory has been found to be another's too.
        self.tied: frozenset[int] = frozenset()
        self.is_differentiable = any(dict(choices).get("differentiable") for choices in lookalikes)

    def tie(self, positions: set[int]) -> None:
        self.plans = {key: plan for key, plan in self.plans.items() if plan.member.position not in positions}
        self.tied |= positions

    def group_of(self, position: int) -> int:
        return bisect_right(self._ends, position)

    def recipe(
        self, position: int, param: Tensor, grad: TensorMeta | None, state: Mapping[str, Any], is_saved: bool = False
    ) -> UpdateRecipe:
        """State that `is_saved` will be copied, so it does not matter where it lies."""
        choices, _, occasion, is_traced = self.conditions
        sharding = Sharding.of(param)
        meta = meta_of(local(param) if sharding else param)
        scalars = [state[key] for key in self._builder.scalar_keys if key in state] if state else ()
        is_wide = any(map(_needs_float64, scalars)) if scalars else torch.get_default_dtype() is torch.float64
        placed = tuple(self._placed(state, meta.device)) if state and not is_saved else ()
        mesh_id, chosen = id(sharding.mesh) if sharding else 0, choices[self.group_of(position)]
        signature = ParamSignature(
            meta, grad, sharding, mesh_id, is_wide, placed, chosen, occasion, is_traced, position in self.tied
        )
        return self._recipes.get(signature) or self._recipes.setdefault(
            signature, UpdateRecipe(self._builder, signature)
        )

    def _placed(self, state: Mapping[str, Any], device: torch.device) -> list[tuple[str, torch.dtype]]:
        borrows, scalar_keys = self._builder.borrows_state, self._builder.scalar_keys
        return [
            (key, value.dtype.to_real())
            for key, value in state.items()
            if (isinstance(value, Tensor) if borrows else is_placed(value, device))
            and value.dtype.to_real() in (_STATE_DTYPES[:2] if key in scalar_keys else _STATE_DTYPES)
        ]

    def gradient_meta(self, position: int, param: Tensor, grad: Tensor | None) -> TensorMeta:
        """Of the gradient that the parameter has, or else the last that it had, or else what autograd would give."""
        if grad is not None:
            if is_dtensor(grad) != is_dtensor(param):
                raise Refusal("only one of it and its gradient is a DTensor")
            return meta_of(local(placed_like(grad, param)) if is_dtensor(grad) else grad)
        meta, plan = meta_of(local(param)), self.plans.get(position)
        last_meta, last_grad = plan.recipe.signature[:2] if plan else self._earlier.get(position, (None, None))
        if last_grad and last_meta == meta:
            return last_grad
        return meta._replace(strides=meta.dense_strides(), is_lazy_view=False)

    def fitted_state(self, position: int, state: State, recipe: UpdateRecipe, settings: Settings) -> State:
        if self._builder.borrows_state:
            return borrow(state, recipe.state)

        def initial(key: str) -> Any:
            """As in torch, state starts from the constructor's values and from the group's rate."""
            return (settings.values[self.group_of(position)] if key == "lr" else self._builder.fallbacks)[key]

        with lasting_tensors():
            return fit(state, recipe.state, initial)

    def plan(
        self, position: int, param: Tensor, grad: Tensor | None, state: State, settings: Settings
    ) -> tuple[ParamPlan | None, State]:
        """The plan, if the parameter has work, and the state that it is for. That is a new dict if it had to change."""
        group = self.group_of(position)
        is_new = grad is not None and not state and position not in self.tied
        if is_new and grad is not None and (model := self._lookalikes[group].find(param, grad)):
            recipe = model.recipe
            fitted = self.fitted_state(position, state, recipe, settings)
            plan = plan_like(model, member_of(recipe, group, position), param, fitted)
        else:
            grad_meta = None if grad is None else self.gradient_meta(position, param, grad)
            recipe = self.recipe(position, param, grad_meta, state)
            if not recipe.update.programs:
                return None, state
            fitted = self.fitted_state(position, state, recipe, settings)
            if not state and recipe.signature.param.kind is Tensor:  # under vmap, each of the batch needs its own
                for key in fitted.keys() - self._builder.scalar_keys:
                    fitted[key] = param.new_empty(fitted[key].shape, dtype=fitted[key].dtype).copy_(fitted[key])
            plan = plan_param(recipe, member_of(recipe, group, position), param, grad, fitted)
            if is_new and grad is not None:
                self._lookalikes[group].add(plan, param, grad)
        if recipe.reduces and is_flattened_shard(param):
            raise Refusal("this step needs norms of whole tensors, which the original FSDP hides; use fully_shard")
        if fitted is not state and param.is_cuda and torch.cuda.is_current_stream_capturing():
            raise Refusal("its state would be created or converted inside a CUDA graph; call preinitialize() first")
        self.plans[~position if grad is None else position] = plan
        return plan, fitted


def _needs_float64(scalar: Any) -> bool:
    if isinstance(scalar, Tensor):
        is_whole = not scalar.is_floating_point() and scalar.is_cpu and scalar.numel() == 1
        return scalar.dtype is torch.float64 or (is_whole and int(scalar) >= COUNT_LIMIT)
    return isinstance(scalar, Real) and float(scalar) >= COUNT_LIMIT
