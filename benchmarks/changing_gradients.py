"""Steps at which other parameters have a gradient every time, in the first epoch and later."""

import random
import statistics
import time

import torch

import stepfuse
from stepfuse.bench.harness import OURS
from stepfuse.bench.models import MODELS
from stepfuse.bench.races import RULES, torch_modes

# The shapes, and how many of them have a gradient at a step.
WORK = {
    "512 experts, a quarter": (MODELS["512 experts"], 128),
    "2,000 small, 8": ([(16,)] * 2000, 8),
    "20,000 small, 8": ([(16,)] * 20_000, 8),
}
STEPS, TURN = 250, 10


def medians(optimizers, shapes, choices):
    """The optimizers take turns of a few steps, all on the same choices of parameters."""
    grads, times = [torch.randn(shape) for shape in shapes], {name: [] for name in optimizers}
    for start in range(0, len(choices), TURN):
        for name, optimizer in optimizers.items():
            params = optimizer.param_groups[0]["params"]
            for chosen in choices[start : start + TURN]:
                for at in chosen:
                    params[at].grad = grads[at]
                begin = time.perf_counter()
                optimizer.step()
                times[name].append(time.perf_counter() - begin)
                for at in chosen:
                    params[at].grad = None
    return {name: 1e3 * statistics.median(each) for name, each in times.items()}


def main():
    random.seed(0)
    for work, (shapes, count) in WORK.items():
        for name in ("AdamW", "NAdam", "SGD"):
            settings = RULES[name][0]
            # torch's fused SGD raises when a gradient first arrives late.
            modes = {
                key: cls for key, cls in torch_modes(name, **settings).items() if (name, key) != ("SGD", "torch fused")
            }
            params = [[torch.nn.Parameter(torch.randn(shape)) for shape in shapes] for _ in range(len(modes) + 1)]
            optimizers = {key: cls(each) for (key, cls), each in zip(modes.items(), params, strict=False)}
            optimizers[OURS] = getattr(stepfuse, name)(params[-1], **settings)
            order = random.sample(range(len(shapes)), len(shapes))
            first = [order[start : start + count] for start in range(0, len(shapes), count)]
            later = [random.sample(order, count) for _ in range(STEPS)]
            for epoch, choices in (("first epoch", first), ("later", later)):
                times = medians(optimizers, shapes, choices)
                ours = times.pop(OURS)
                print(f"{work}, {name}, {epoch}: {min(times.values()) / ours:.2f}x ({ours:.3g} ms)", flush=True)


if __name__ == "__main__":
    main()
