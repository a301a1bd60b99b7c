"""The newer rules against their authors' packages and the collections that have them."""

import importlib
import inspect
import sys
from functools import partial

import torch

import stepfuse
from stepfuse.bench.harness import OURS, STREAMING, Race
from stepfuse.bench.models import MODELS
from stepfuse.bench.races import USUAL_MODELS, streaming

# For each piece of work: the settings, the bytes that a float32 step must move per parameter, and the peers.
WORK = {
    "SGDScheduleFree": ({"lr": 1e-3}, 20, ["schedulefree.SGDScheduleFree", "pytorch_optimizer.ScheduleFreeSGD"]),
    "AdamWScheduleFree": ({}, 28, ["schedulefree.AdamWScheduleFree", "pytorch_optimizer.ScheduleFreeAdamW"]),
    "RAdamScheduleFree": (
        {"silent_sgd_phase": False},
        28,
        ["schedulefree.RAdamScheduleFree", "pytorch_optimizer.ScheduleFreeRAdam"],
    ),
    # d must stay small: the gradients repeat, which it would take for a long way to go.
    "Prodigy": ({"growth_rate": 1.0, "d0": 1e-4}, 52, ["prodigyopt.Prodigy", "pytorch_optimizer.Prodigy"]),
    "AdEMAMix": ({}, 36, ["pytorch_optimizer.AdEMAMix"]),
    "ADOPT": ({}, 28, ["timm.optim.Adopt", "pytorch_optimizer.ADOPT"]),
    "Adan": ({}, 44, ["timm.optim.Adan", "pytorch_optimizer.Adan"]),
    "StableAdamW": ({"lr": 1e-3}, 36, ["optimi.StableAdamW", "pytorch_optimizer.StableAdamW"]),
    "CAME": ({"lr": 2e-4}, 36, ["came_pytorch.CAME", "pytorch_optimizer.CAME"]),
    "AdamW with caution": ({"caution": True}, 36, ["timm.optim.AdamWLegacy"]),
}
IN_HEAVYBALL = {"AdamWScheduleFree": "SFAdamW", "AdEMAMix": "AdEMAMix", "ADOPT": "ADOPT", "AdamW with caution": "AdamW"}
# These use .grad as scratch memory.
OVERWRITING = ("schedulefree", "optimi", "pytorch_optimizer", "heavyball")


def class_at(path):
    if path.startswith("timm") and "timm" not in sys.modules:
        # timm's own start-up imports its models, and they need torchvision.
        package, models = (importlib.util.module_from_spec(importlib.util.find_spec("timm")) for _ in range(2))
        models.group_parameters = None
        sys.modules.update({"timm": package, "timm.models": models})
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(module), name)


def in_training(cls, settings, params):
    optimizer = cls(params, **settings)
    getattr(optimizer, "train", lambda: None)()
    return optimizer.step


def modes(path, settings):
    cls, package = class_at(path), path.partition(".")[0]
    has_modes = "foreach" in inspect.signature(cls).parameters
    flags = {" loop": {"foreach": False}, " foreach": {"foreach": True}} if has_modes else {"": {}}
    return {package + mode: partial(in_training, cls, settings | each) for mode, each in flags.items()}


def race(work, model, peers):
    settings, size, _ = WORK[work]
    contenders = {OURS: partial(in_training, getattr(stepfuse, work.split()[0]), settings)}
    for path in peers:
        contenders |= modes(path, settings)
    return Race(
        work,
        model,
        MODELS[model],
        contenders,
        bytes_per_parameter=size,
        yardsticks={STREAMING: partial(streaming, size)},
        overwriting=[name for name in contenders if name.startswith(OVERWRITING)],
    )


def modern():
    for work, (_, _, peers) in WORK.items():
        yield from (race(work, model, peers) for model in USUAL_MODELS[:3])
    # A convolution's small kernels are CAME's matrices, so on ResNet-50 it moves far more than the table's bytes.
    yield race("CAME", "768-wide blocks", WORK["CAME"][2])


def compiled_collection(name, params, **settings):
    torch.compiler.reset()
    return class_at("pytorch_optimizer.create_optimizer")(
        torch.nn.ParameterList(params), name, compile=True, **settings
    )


def modern_compiled():
    """The peers that use torch.compile. They need a C++ compiler, and a minute or more for each first step."""
    for work, (settings, _, peers) in WORK.items():
        for model in USUAL_MODELS[:3]:
            row = race(work, model, [f"heavyball.{IN_HEAVYBALL[work]}"] if work in IN_HEAVYBALL else [])
            for name in (path.partition(".")[2] for path in peers if path.startswith("pytorch_optimizer")):
                row.contenders["pytorch_optimizer compiled"] = partial(
                    in_training, partial(compiled_collection, name), settings
                )
                row.overwriting.append("pytorch_optimizer compiled")
            yield row
