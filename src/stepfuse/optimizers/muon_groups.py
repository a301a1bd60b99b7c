"""Sorting a model's parameters for Muon."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import nn


def _output_layer(model: nn.Module) -> nn.Module | None:
    """A Hugging Face model names its head. In any other, it is taken to be the last linear layer."""
    named = model.get_output_embeddings() if callable(getattr(model, "get_output_embeddings", None)) else None  # type: ignore[operator]
    return named or next((module for module in reversed(list(model.modules())) if isinstance(module, nn.Linear)), None)


def muon_groups(model: nn.Module, *, heads: Iterable[nn.Module] | None = None, **adamw: Any) -> list[dict[str, Any]]:
    """Groups for `Muon`: hidden matrices, then for AdamW's rule embeddings and heads, then biases and norms.

    The last have no weight decay. Frozen parameters and empty groups are left out.

    Args:
        heads: the output layers, if they are not the model's last linear layer.
        adamw: hyperparameters of the AdamW groups, such as `lr` and `betas`.
    """
    outer: list[nn.Module] = [
        module for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)
    ]
    outer += [head for head in ([_output_layer(model)] if heads is None else heads) if head is not None]
    at_the_ends = {param for module in outer for param in module.parameters()}
    norms = {
        param
        for module in model.modules()
        if isinstance(module, nn.LayerNorm | nn.RMSNorm)
        for param in module.parameters()
    }
    groups: list[dict[str, Any]] = [
        {"params": []},
        {"params": [], "use_muon": False, **adamw},
        {"params": [], "use_muon": False, **adamw, "weight_decay": 0.0},
    ]
    for name, param in model.named_parameters():
        if param.requires_grad:
            # A class token of shape (1, 1, n) is a vector too.
            is_vector = param in norms or sum(size > 1 for size in param.shape) < 2 or param.shape[0] == 1
            groups[1 if param in at_the_ends and param.dim() > 1 else 2 if is_vector else 0]["params"].append(
                (name, param)
            )
    return [group for group in groups if group["params"]]
