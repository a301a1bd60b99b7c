"""Train real models with Adadelta, NAdam, LARS and SparseAdam, each beside its counterpart in torch."""

import re
import statistics
import sysconfig
import time
from collections import Counter
from functools import partial
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.nn import functional as F
from tqdm import tqdm

import stepfuse


class TorchLARS(torch.optim.SGD):
    """LARS without weight decay in torch operations: scale each gradient by its trust ratio, then take SGD's step."""

    def __init__(self, params, trust_coefficient, **settings):
        super().__init__(params, foreach=True, **settings)
        self.trust_coefficient = trust_coefficient

    @torch.no_grad()
    def step(self):
        params = self.param_groups[0]["params"]
        grads = [param.grad for param in params]
        weight_norms, grad_norms = (torch.stack(torch._foreach_norm(each)) for each in (params, grads))
        ratios = self.trust_coefficient * weight_norms / (grad_norms + 1e-8)
        torch._foreach_mul_(grads, ratios.where((weight_norms > 0) & (grad_norms > 0), 1.0).unbind())
        super().step()


def fit(optimizer, losses, steps, schedule=None):
    """Returns the median time of `optimizer.step()`."""
    times = []
    for loss in tqdm(
        losses, total=steps, desc=f"{type(optimizer).__module__.split('.')[0]} {type(optimizer).__name__}", leave=False
    ):
        optimizer.zero_grad()
        loss.backward()
        start = time.perf_counter()
        optimizer.step()
        times.append(time.perf_counter() - start)
        if schedule:
            schedule.step()
    if isinstance(optimizer, stepfuse.Optimizer):
        assert "eager" not in optimizer.explain()
    return statistics.median(times)


def digits(make_optimizer, epochs=20, batch_size=32, warm_up=0):
    images, labels = load_digits(return_X_y=True)
    parts = train_test_split((images / 16).astype("float32"), labels, test_size=0.25, random_state=0, stratify=labels)
    x, held_out_x, y, held_out_y = map(torch.as_tensor, parts)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = make_optimizer(model.parameters())
    batches = [batch for _ in range(epochs) for batch in torch.randperm(len(x)).split(batch_size or len(x))]
    schedule = None
    if warm_up:
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda t: min((t + 1) / warm_up, (epochs - t) / (epochs - warm_up))
        )
    seconds = fit(optimizer, (F.cross_entropy(model(x[batch]), y[batch]) for batch in batches), len(batches), schedule)
    return f"{model(held_out_x).argmax(1).eq(held_out_y).float().mean():.1%} correct", seconds


def skip_gram(make_optimizer, steps=1500, batch_size=1024, width=64, negatives=5, window=3):
    """Word vectors from the standard library's source."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    words = [word for path in files for word in re.findall(r"[a-z_]\w*", path.read_text(errors="replace").lower())]
    counts = Counter(words)
    index = {word: at for at, word in enumerate(counts)}
    ids = torch.tensor([index[word] for word in words])
    noise = torch.tensor(list(counts.values())) ** 0.75
    torch.manual_seed(0)
    # Every tenth stretch of a hundred words is held out.
    stretches = torch.arange(len(ids) // 100)
    training, held_out = stretches[stretches % 10 > 0], stretches[stretches % 10 == 0]
    centres, contexts = (nn.Embedding(len(index), width, sparse=True) for _ in range(2))
    nn.init.uniform_(centres.weight, -0.5 / width, 0.5 / width)
    nn.init.zeros_(contexts.weight)

    def loss(among, count):
        at = among[torch.randint(len(among), (count,))] * 100 + torch.randint(window, 100 - window, (count,))
        near = at + torch.randint(1, window + 1, (count,)) * (2 * torch.randint(2, (count,)) - 1)
        others = torch.multinomial(noise, count * negatives, replacement=True).view(count, negatives)
        scores = (contexts(torch.cat([ids[near, None], others], 1)) * centres(ids[at])[:, None]).sum(2)
        return -(F.logsigmoid(scores[:, 0]) + F.logsigmoid(-scores[:, 1:]).sum(1)).mean()

    optimizer = make_optimizer([centres.weight, contexts.weight])
    seconds = fit(optimizer, (loss(training, batch_size) for _ in range(steps)), steps)
    return f"loss {loss(held_out, 50_000).item():.3f}", seconds


def main():
    lars = {"lr": 1.0, "momentum": 0.9, "trust_coefficient": 0.02}
    runs = [
        ("Adadelta", "digits", digits, torch.optim.Adadelta, {}),
        ("NAdam", "digits", digits, torch.optim.NAdam, {}),
        ("LARS", "digits, full batch", partial(digits, epochs=60, batch_size=None, warm_up=10), TorchLARS, lars),
        ("SparseAdam", "skip-gram", skip_gram, torch.optim.SparseAdam, {"lr": 1e-2}),
    ]
    row = "{:<11} {:<19} {:>14} {:>14} {:>12} {:>11} {:>9}".format
    print(row("optimizer", "task", "held out", "with torch", "step", "with torch", "speed-up"))
    for name, title, task, counterpart, settings in runs:
        (ours, our_time), (theirs, their_time) = (
            task(partial(cls, **settings)) for cls in (getattr(stepfuse, name), counterpart)
        )
        print(
            row(
                name,
                title,
                ours,
                theirs,
                f"{our_time * 1e6:.0f} us",
                f"{their_time * 1e6:.0f} us",
                f"{their_time / our_time:.1f}x",
            )
        )
    print("All four ran on fused kernels.")


if __name__ == "__main__":
    main()
