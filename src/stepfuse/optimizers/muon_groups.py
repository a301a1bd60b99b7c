"""Sorting a model's parameters for Muon, by what each one does."""

from __future__ import annotations

import re
from collections.abc import Iterable
from enum import Enum, auto
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

_LAYERS = (nn.Linear, nn.Bilinear, _ConvNd)
# Outside torch's layers, only names tell a parameter's role. In doubt it gets AdamW's rule, which suits any.
_NAMES_A_MAP = re.compile(r"weight|proj|kernel|matri|lora|(^|_)(w[a-z]?\d*|v\d)(_|$)", re.IGNORECASE)
_NAMES_NO_MAP = re.compile(r"bias|emb|norm|scale|table|token|(^|_)pos", re.IGNORECASE)


class _Role(Enum):
    MATRIX = auto()  # of its first dimension by the rest
    STACK = auto()  # of matrices
    OUTER = auto()  # AdamW's rule, with decay
    VECTOR = auto()  # and without


def _is_from_transformers(module: nn.Module) -> bool:
    return any(each.__name__ == "PreTrainedModel" for each in type(module).__mro__)


def _named_head(module: Any) -> nn.Module | None:
    return module.get_output_embeddings() if callable(getattr(module, "get_output_embeddings", None)) else None


def _heads(model: nn.Module) -> list[nn.Module]:
    """Those that are named as such, classifiers, and else the last linear layer that is not part of a backbone."""
    known: list[Any] = list(filter(_is_from_transformers, model.modules()))
    backbones = (each for each in known if each.base_model is each and _named_head(each) is None)
    inner = {layer for each in backbones for name, layer in each.named_modules() if not name.startswith("classifier")}
    heads = [head for head in map(_named_head, (model, *known)) if head is not None]
    for each in known:
        layers = (layer for layer in each.modules() if isinstance(layer, _LAYERS) and layer not in inner)
        labels = getattr(each.config, "num_labels", None)
        heads += [layer for layer in layers if _outputs(layer) == labels]
    if _named_head(model) is None:
        heads += [layer for layer in model.modules() if isinstance(layer, nn.Linear) and layer not in inner][-1:]
    return heads


def _outputs(layer: nn.Linear | nn.Bilinear | _ConvNd) -> int:
    return layer.out_channels if isinstance(layer, _ConvNd) else layer.out_features


def _owner(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    """The module that uses a parameter and its name there, past parametrizations and lists of parameters."""
    path = re.sub(r"parametrizations\.(\w+)\.original\d*$", r"\1", name).split(".")
    depth = len(path) - 1
    while depth and isinstance(model.get_submodule(".".join(path[:depth])), nn.ParameterList | nn.ParameterDict):
        depth -= 1
    return model.get_submodule(".".join(path[:depth])), "_".join(path[depth:])


def _role(param: Tensor, owner: nn.Module, name: str) -> _Role:
    kind, is_layer = type(owner).__name__, isinstance(owner, _LAYERS)
    # A class token of shape (1, 1, n) is a vector too.
    if sum(size > 1 for size in param.shape) < 2 or isinstance(owner, nn.LayerNorm | nn.RMSNorm):
        return _Role.VECTOR
    if not _NAMES_A_MAP.search(name) or _NAMES_NO_MAP.search(name) or (not is_layer and kind.endswith("Norm")):
        return _Role.VECTOR
    if not is_layer and kind.endswith("Embedding") and name == "weight":
        return _Role.OUTER
    if param.dim() == 3 and not is_layer and "conv" not in (kind + name).lower():
        return _Role.STACK if min(param.shape[1:]) > 1 else _Role.OUTER
    if param.shape[0] == 1:
        return _Role.VECTOR
    # The filters of a depthwise convolution each see one channel, so together they are no matrix.
    is_depthwise = param.dim() > 2 and param.shape[1] == 1 and getattr(owner, "groups", None) != 1
    return _Role.OUTER if is_depthwise else _Role.MATRIX


def muon_groups(model: nn.Module, *, heads: Iterable[nn.Module] | None = None, **adamw: Any) -> list[dict[str, Any]]:
    """Groups for `Muon`: hidden linear maps, then for AdamW's rule embeddings and heads, then the rest without decay.

    Stacks of experts are in the first, or in a fourth if that has convolutions. Frozen parameters and empty groups
    are left out.

    Args:
        heads: the output layers, if they are not the ones that the model names, or its last linear layer.
        adamw: hyperparameters of the AdamW groups, such as `lr` and `betas`.
    """
    outer = [each for each in model.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag)]
    ends = (*outer, *(_heads(model) if heads is None else heads))
    at_the_ends = {param for module in ends if module is not None for param in module.parameters() if param.dim() > 1}
    roles = {
        (name, param): _Role.OUTER if param in at_the_ends else _role(param, *_owner(model, name))
        for name, param in model.named_parameters()
        if param.requires_grad
    }

    def group(*among: _Role, **settings: Any) -> dict[str, Any]:
        return {"params": [named for named, role in roles.items() if role in among], **settings}

    dims = {param.dim() for (_, param), role in roles.items() if role is _Role.MATRIX}
    if _Role.STACK in roles.values() and dims <= {2}:
        hidden = [group(_Role.MATRIX, _Role.STACK, stacked=True)]
    else:
        hidden = [group(_Role.MATRIX, **{"stacked": False} if 3 in dims else {}), group(_Role.STACK, stacked=True)]
    adamw = {"use_muon": False, **adamw}
    groups = hidden[0], group(_Role.OUTER, **adamw), group(_Role.VECTOR, **adamw | {"weight_decay": 0.0}), *hidden[1:]
    return [each for each in groups if each["params"]]
