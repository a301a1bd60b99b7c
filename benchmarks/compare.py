"""The whole benchmark: the suites of `python -m stepfuse bench`, other libraries, and awkward inputs."""

import argparse
import io
from functools import partial

import torch
from embeddings import embeddings
from modern import modern, modern_compiled
from torch.optim import _functional as torch_functional

import stepfuse
from stepfuse.bench import races
from stepfuse.bench.command import main
from stepfuse.bench.harness import OURS, Race, dense_gradients
from stepfuse.bench.models import MODELS
from stepfuse.bench.races import RULES, USUAL_MODELS, contenders, rule_race, stepping, torch_modes

ADAM = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8}


def outside_peers(name):
    """Imported here, so that the suites against torch run where these are not installed."""
    import heavyball
    import optimi
    import pytorch_optimizer

    settings = RULES[name][0]
    modes = {"loop": {"foreach": False}, "foreach": {"foreach": True}}
    by_optimi = {"AdamW": ADAM, "Lion": {"lr": 1e-4}, "RAdam": ADAM, "SGD": {"lr": 1e-3, **settings}}
    by_collection = {"LARS": ("LARS", settings), "LAMB": ("Lamb", settings), "Lion": ("Lion", {})}
    peers = {}
    for mode, flags in modes.items():
        if name in by_optimi:
            peers[f"optimi {mode}"] = stepping(getattr(optimi, name), **by_optimi[name], **flags)
        if name in by_collection:
            theirs, given = by_collection[name]
            peers[f"pytorch_optimizer {mode}"] = stepping(getattr(pytorch_optimizer, theirs), **given, **flags)
    if name in ("AdamW", "NAdam"):
        peers["HeavyBall"] = stepping(getattr(heavyball, name), **ADAM)
    return peers


def libraries():
    for name in ("LARS", "LAMB", "Lion"):
        for model in USUAL_MODELS:
            race = rule_race(name, model)
            race.contenders |= outside_peers(name)
            yield race


def compiled(name, params):
    torch.compiler.reset()
    return torch.compile(getattr(torch.optim, name)(params, foreach=True).step)


def compilers():
    """These need a C++ compiler, and a minute or more for each first step."""
    for name in ("Adadelta", "NAdam", "AdamW"):
        race = rule_race(name, "ResNet-50")
        race.contenders |= outside_peers(name)
        if name != "AdamW":
            race.contenders["torch.compile"] = partial(compiled, name)
        yield race


def some_experts(params):
    return [grad if torch.rand(()) < 0.25 else None for grad in dense_gradients(params)]


def transposed_gradients(params):
    return [grad.mT.contiguous().mT if grad.dim() > 1 else grad for grad in dense_gradients(params)]


def group_per_parameter(cls, params):
    optimizer = cls([{"params": [param], "lr": 1e-3 * 0.999**at} for at, param in enumerate(params)])

    def step():
        for group in optimizer.param_groups:  # as a scheduler does
            group["lr"] *= 0.9999
        optimizer.step()

    return step


def awkward():
    for name in ("AdamW", "NAdam", "SGD"):
        settings = RULES[name][0]

        def race(note, model, name=name, settings=settings, **changes):
            return Race(
                name, f"{model}{note}", MODELS[model], **{"contenders": contenders(name, **settings), **changes}
            )

        for model in ("one 200M tensor", "10 ResNet-50s"):
            # Only the fastest of torch's modes, for the sake of memory.
            everyone = contenders(name, **settings)
            yield race(
                "",
                model,
                contenders={
                    key: everyone[key] for key in (OURS, "torch fused" if "torch fused" in everyone else "torch loop")
                },
            )
        yield race("", "10,000 tiny tensors")
        classes = {OURS: partial(getattr(stepfuse, name), **settings), **torch_modes(name, **settings)}
        yield race(
            ", a group each",
            "LoRA",
            contenders={key: partial(group_per_parameter, cls) for key, cls in classes.items()},
        )
        # torch's fused SGD raises when a gradient first arrives late.
        able = {
            key: each for key, each in contenders(name, **settings).items() if (name, key) != ("SGD", "torch fused")
        }
        yield race(", a changing quarter", "512 experts", gradients=some_experts, contenders=able)
        yield race(", one thread", "ResNet-50", threads=1)
        yield race(", channels_last", "ResNet-50", memory_format=torch.channels_last)
        # torch's fused kernels give wrong results when layouts differ.
        correct = {key: each for key, each in contenders(name, **settings).items() if key != "torch fused"}
        yield race(", transposed gradients", "256-wide blocks", gradients=transposed_gradients, contenders=correct)
        for dtype in (torch.float64, torch.float16, torch.bfloat16):
            yield race(f", {dtype}", "256-wide blocks", dtype=dtype)


def options():
    variants = [
        ("Adam", {"amsgrad": True, "weight_decay": 0.1, "maximize": True}),
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "dampening": 0.1}),
        ("RMSprop", {"centered": True, "momentum": 0.9}),
        ("NAdam", {"lr": torch.tensor(1e-3)}),
    ]
    for model in ("MLP", "256-wide blocks"):
        for name, settings in variants:
            yield Race(f"{name}({', '.join(settings)})", model, MODELS[model], contenders(name, **settings))
        yield Race("NAdam(decay)", model, MODELS[model], contenders("NAdam", {"decay": lambda beta1, t: beta1}))
    for name, settings in (("SGD", {}), ("SGD", {"momentum": 0.9}), ("Adagrad", {})):
        # torch's fused modes refuse sparse gradients.
        able = {key: each for key, each in contenders(name, **settings).items() if key != "torch fused"}
        ids = partial(races.sparse_gradients, 16_384, True)
        yield Race(
            f"{name}({', '.join(settings)})", "200,000 x 64, 16,384 skewed ids", [(200_000, 64)], able, gradients=ids
        )


def functional_adamw(function, params, **flags):
    state = [[torch.zeros_like(param) for param in params] for _ in range(2)]
    steps = [torch.zeros((), device=param.device) for param in params]
    settings = {
        "amsgrad": False,
        "beta1": 0.9,
        "beta2": 0.999,
        "lr": 1e-3,
        "weight_decay": 0.01,
        "eps": 1e-8,
        "maximize": False,
    }
    return torch.no_grad()(
        lambda: function(params, [param.grad for param in params], *state, [], steps, **settings, **flags)
    )


def functional_sparse_adam(function, params):
    state = [[torch.zeros_like(param) for param in params] for _ in range(2)]
    settings = {"eps": 1e-8, "beta1": 0.9, "beta2": 0.999, "lr": 1e-3, "maximize": False}
    return torch.no_grad()(lambda: function(params, [param.grad for param in params], *state, [10], **settings))


def checkpointing(cls, loads, params):
    optimizer = cls(params)
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer.step()
    saved = io.BytesIO()
    torch.save(optimizer.state_dict(), saved)

    def step():
        saved.seek(0)
        if loads:
            optimizer.load_state_dict(torch.load(saved))
        else:
            torch.save(optimizer.state_dict(), saved)

    return step


def interfaces():
    for model in USUAL_MODELS[:3]:
        both = {
            OURS: partial(functional_adamw, stepfuse.functional.adamw),
            "torch fused": partial(functional_adamw, torch_functional.adamw, fused=True),
        }
        yield Race("functional.adamw", model, MODELS[model], both)
        for work in ("save", "load"):
            both = {
                key: partial(checkpointing, library.AdamW, work == "load")
                for key, library in ((OURS, stepfuse), ("torch", torch.optim))
            }
            yield Race(f"AdamW checkpoint, {work}", model, MODELS[model], both, moves_weights=False)
    both = {
        key: partial(functional_sparse_adam, library.sparse_adam)
        for key, library in ((OURS, stepfuse.functional), ("torch", torch_functional))
    }
    yield Race(
        "functional.sparse_adam",
        "200,000 x 64, 16,384 skewed ids",
        [(200_000, 64)],
        both,
        gradients=partial(races.sparse_gradients, 16_384, True),
    )


if __name__ == "__main__":
    own = {
        "libraries": libraries,
        "modern": modern,
        "modern-compiled": modern_compiled,
        "compilers": compilers,
        "awkward": awkward,
        "options": options,
        "interfaces": interfaces,
        "embeddings": embeddings,
    }
    main(argparse.ArgumentParser(description=__doc__), races.SUITES | own)
