"""stepfuse against torch: what is timed, and torch's modes for it."""

from __future__ import annotations

import inspect
import math
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

import stepfuse
from stepfuse.bench.harness import OURS, STREAMING, Contender, Race, Step
from stepfuse.bench.models import MODELS, transformer_matrices

# Settings, and the bytes that a float32 step reads and writes per parameter.
RULES: dict[str, tuple[dict[str, Any], int]] = {
    "Adadelta": ({}, 28),
    "NAdam": ({}, 28),
    "LARS": ({"lr": 0.1, "momentum": 0.9, "weight_decay": 1e-4}, 28),
    "SGD": ({"momentum": 0.9}, 20),
    "Adam": ({}, 28),
    "AdamW": ({}, 28),
    "Adagrad": ({}, 20),
    "Adamax": ({}, 28),
    "ASGD": ({}, 20),
    "RAdam": ({}, 28),
    "RMSprop": ({}, 20),
    "Rprop": ({}, 28),
    "Lion": ({}, 20),
    "LAMB": ({"weight_decay": 1e-2}, 44),
}
IN_TORCH = [name for name in RULES if hasattr(torch.optim, name)]
USUAL_MODELS = ("MLP", "LoRA", "ResNet-50", "DistilGPT-2")


def stepping(cls: Callable[..., Any], **settings: Any) -> Contender:
    return lambda params: cls(params, **settings).step


def torch_modes(name: str, **settings: Any) -> dict[str, Callable[..., Any]]:
    """A constructor for each way that torch can run a rule."""
    if not hasattr(torch.optim, name):
        return {}
    cls = getattr(torch.optim, name)
    accepted = inspect.signature(cls).parameters
    modes = {"loop": {"foreach": False}, "foreach": {"foreach": True}, "fused": {"fused": True}}
    usable = {mode: flags for mode, flags in modes.items() if flags.keys() <= accepted.keys()} or {"loop": {}}
    return {f"torch {mode}": partial(cls, **settings, **flags) for mode, flags in usable.items()}


def contenders(name: str, ours: dict[str, Any] | None = None, **settings: Any) -> dict[str, Contender]:
    constructors: dict[str, Any] = {
        OURS: partial(getattr(stepfuse, name), **settings, **ours or {}),
        **torch_modes(name, **settings),
    }
    return {label: stepping(cls) for label, cls in constructors.items()}


def streaming(size: int, params: list[Tensor]) -> Step:
    """Move `size` bytes per parameter with no arithmetic to speak of: about the best that memory allows."""
    is_gpu = params[0].is_cuda
    length = sum(param.numel() for param in params) * size // (8 if is_gpu else 12)
    a, b = params[0].new_ones(length), params[0].new_ones(length)
    # A CPU's copy reads its destination too, so there an in-place sum is the fair measure.
    return partial(a.copy_ if is_gpu else a.add_, b)


def rule_race(name: str, model: str) -> Race:
    settings, size = RULES[name]
    yardsticks: dict[str, Contender] = {STREAMING: partial(streaming, size)}
    if name in ("Adadelta", "NAdam"):
        yardsticks["torch fused AdamW"] = stepping(torch.optim.AdamW, fused=True)
    return Race(
        name, model, MODELS[model], contenders(name, **settings), bytes_per_parameter=size, yardsticks=yardsticks
    )


def rules(names: Sequence[str] = IN_TORCH, models: Sequence[str] = USUAL_MODELS) -> Iterator[Race]:
    return (rule_race(name, model) for name in names for model in models)


def sparse_gradients(count: int, skewed: bool, params: list[Tensor]) -> list[Tensor]:
    """Skewed ids follow Zipf's law, as words and items do."""
    rows, width = params[0].shape
    draws = torch.rand(count, dtype=torch.float64, device=params[0].device)
    ids = (rows**draws - 1 if skewed else rows * draws).long()
    return [
        torch.sparse_coo_tensor(
            ids[None], params[0].new_empty(count, width).normal_(), (rows, width), check_invariants=True
        )
    ]


def sparse(
    tables: Sequence[tuple[int, int]] = (
        (100_000, 16),
        (100_000, 300),
        (1_000_000, 64),
        (4_000_000, 16),
        (4_000_000, 64),
    ),
    count: int = 65_536,
) -> Iterator[Race]:
    for rows, width in tables:
        for skewed in (True, False):
            model = f"{rows:,} x {width}, {count:,} {'skewed' if skewed else 'uniform'} ids"
            yield Race(
                "SparseAdam",
                model,
                [(rows, width)],
                contenders("SparseAdam"),
                gradients=partial(sparse_gradients, count, skewed),
            )


def _torch_whole_update(params: list[Tensor]) -> Step:
    optimizer, averages = torch.optim.AdamW(params, fused=True), [param.detach().clone() for param in params]

    @torch.no_grad()
    def step() -> None:
        torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        optimizer.step()
        torch._foreach_lerp_(averages, params, 1e-3)

    return step


def _clipping(function: Callable[..., Tensor], limit: list[float], params: list[Tensor], **flags: bool) -> Step:
    def step() -> None:
        # The gradients are reused, so the limit keeps falling to make every call scale them.
        limit[0] *= 0.9999
        function(params, limit[0], **flags)

    return step


def whole_update(models: Sequence[str] = USUAL_MODELS) -> Iterator[Race]:
    for model in models:
        both = {OURS: stepping(stepfuse.AdamW, max_grad_norm=1.0, ema_decay=0.999), "torch fused": _torch_whole_update}
        yield Race("clip + AdamW + EMA", model, MODELS[model], both, bytes_per_parameter=40)
    for work, start, size in (("clip_grad_norm_", 1.0, 12), ("clip_grad_norm_, within the limit", math.inf, 4)):
        for model in models:
            limit = [start]
            clippers: dict[str, Contender] = {OURS: partial(_clipping, stepfuse.clip_grad_norm_, limit)}
            for mode in ("loop", "foreach"):
                clippers[f"torch {mode}"] = partial(
                    _clipping, torch.nn.utils.clip_grad_norm_, limit, foreach=mode == "foreach"
                )
            yield Race(work, model, MODELS[model], clippers, bytes_per_parameter=size, moves_weights=False)


def precision(models: Sequence[str] = USUAL_MODELS[1:]) -> Iterator[Race]:
    formats: dict[str, tuple[dict[str, Any], float]] = {
        "default": ({}, 18),
        "int8, 24 bits": ({"state_dtype": torch.int8, "master_bits": 24}, 12),
        "int8, 16 bits": ({"state_dtype": torch.int8, "master_bits": 16}, 10),
    }
    for label, (options, size) in formats.items():
        for model in models:
            yield Race(
                f"bfloat16 AdamW, {label}",
                model,
                MODELS[model],
                contenders("AdamW", options),
                torch.bfloat16,
                bytes_per_parameter=size,
            )


def matrices() -> Iterator[Race]:
    for model in ("LoRA", "256-wide blocks", "ResNet-50", "DistilGPT-2"):
        yardsticks = {"stepfuse AdamW": stepping(stepfuse.AdamW)}
        yield Race("Adafactor", model, MODELS[model], contenders("Adafactor"), yardsticks=yardsticks)
    blocks = {f"{width}-wide blocks": transformer_matrices(width, 12) for width in (64, 128, 256)}
    for model, shapes in {"LoRA": MODELS["LoRA"], **blocks, "768-wide blocks": MODELS["768-wide blocks"]}.items():
        yield Race("Muon", model, shapes, contenders("Muon"))


def _without_kernels(contender: Contender, params: list[Tensor]) -> Step:
    """The first step chooses the back end, so the switch is set for that one only, and costs the others nothing."""
    with patch.dict(os.environ, STEPFUSE_KERNELS="0"):
        step = contender(params)

    def first() -> None:
        with patch.dict(os.environ, STEPFUSE_KERNELS="0"):
            step()
        steps[0] = step

    steps: list[Step] = [first]
    return lambda: steps[0]()


def eager() -> Iterator[Race]:
    """The back end of torch operations against the mode that torch picks on a GPU."""
    rows: list[tuple[str, torch.dtype, Sequence[str]]]
    # The largest model takes seconds a race, so only the most used rules meet it.
    rows = [
        (name, dtype, USUAL_MODELS if name in ("AdamW", "SGD") else USUAL_MODELS[:3])
        for dtype in (torch.float32, torch.bfloat16)
        for name in IN_TORCH
    ]
    rows += [(name, torch.float16, USUAL_MODELS[:3]) for name in ("AdamW", "SGD")]
    rows += [(name, torch.float32, ("LoRA", "256-wide blocks")) for name in ("Adafactor", "Muon")]
    for name, dtype, models in rows:
        every = contenders(name, **RULES[name][0] if name in RULES else {})
        peer = "torch foreach" if "torch foreach" in every else "torch loop"
        both: dict[str, Contender] = {OURS: partial(_without_kernels, every[OURS]), peer: every[peer]}
        work = f"{str(dtype).removeprefix('torch.')} {name} without kernels"
        yield from (Race(work, model, MODELS[model], both, dtype) for model in models)


def quick() -> Iterator[Race]:
    yield from rules(("Adadelta", "NAdam", "AdamW", "SGD"), USUAL_MODELS[:3])
    yield from sparse([(1_000_000, 64)])
    yield from whole_update(["ResNet-50"])


SUITES: dict[str, Callable[[], Iterator[Race]]] = {
    "quick": quick,
    "rules": rules,
    "sparse": sparse,
    "update": whole_update,
    "precision": precision,
    "matrices": matrices,
    "eager": eager,
}
