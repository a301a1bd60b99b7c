"""Fine-tune DistilGPT-2 in each number format, and compare held-out loss and weight movement with float32's."""

import argparse
import copy
from pathlib import Path
from pydoc_data.topics import topics

import matplotlib.pyplot as plt
import torch
from tqdm import trange
from transformers import AutoModelForCausalLM, AutoTokenizer

import stepfuse

MODEL, LENGTH, BATCH, RATE, EVALUATIONS = "distilbert/distilgpt2", 64, 2, 2e-5, 6
RUNS = {
    "float32": (torch.float32, stepfuse.AdamW, {}),
    "bfloat16, default": (torch.bfloat16, stepfuse.AdamW, {}),
    "int8 state, 24 bits": (torch.bfloat16, stepfuse.AdamW, {"state_dtype": torch.int8, "master_bits": 24}),
    "int8 state, 16 bits": (torch.bfloat16, stepfuse.AdamW, {"state_dtype": torch.int8, "master_bits": 16}),
    "torch, bfloat16": (torch.bfloat16, torch.optim.AdamW, {"fused": True}),
}


def sequences():
    """The Python language reference, as pydoc ships it. Topics repeat paragraphs, so each is kept once."""
    paragraphs = dict.fromkeys(part for text in topics.values() for part in text.split("\n\n"))
    text = "\n".join(" ".join(paragraph.split()) for paragraph in paragraphs)
    ids = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(text, verbose=False)["input_ids"])
    rows = ids[: len(ids) // LENGTH * LENGTH].view(-1, LENGTH)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    return rows[16:], rows[:16]


def master_weights(model, optimizer):
    def master(param):
        state, weight = optimizer.state[param], param.detach().float()
        if "master_remainder" not in state:
            return weight
        fraction = (state["master_remainder"] + state.get("master_remainder_low", 0) / 256) / 256
        return weight + fraction * 2 ** weight.abs().log2().floor() * torch.finfo(param.dtype).eps

    return torch.cat([master(param).flatten() for param in model.parameters()])


def fine_tune(name, steps, training, held_out):
    dtype, cls, options = RUNS[name]
    # All runs start from the same bfloat16 weights, without dropout.
    model = AutoModelForCausalLM.from_pretrained(MODEL).to(torch.bfloat16).to(dtype).eval()
    optimizer = cls(model.parameters(), lr=RATE, **options)
    start, losses = master_weights(model, optimizer), {}
    for step in trange(steps + 1, desc=name, leave=False):
        if step % (steps // EVALUATIONS) == 0:
            with torch.no_grad():
                losses[step] = copy.deepcopy(model).float()(held_out, labels=held_out).loss.item()
        if step < steps:
            batch = training[torch.arange(step * BATCH, (step + 1) * BATCH) % len(training)]
            model(batch, labels=batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    return losses, (master_weights(model, optimizer) - start).double()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--plot", type=Path, default=Path("docs/images/formats.png"))
    options = parser.parse_args()
    data, reference = sequences(), None
    _, axes = plt.subplots(figsize=(6.4, 3.6), layout="constrained")
    for name, marker in zip(RUNS, "osx+^", strict=True):
        losses, moved = fine_tune(name, options.steps, *data)
        reference = moved if reference is None else reference
        along = moved @ reference / reference.square().sum()
        noise = (moved - along * reference).norm() / reference.norm()
        length = moved.norm() / reference.norm()
        print(
            f"{name}: loss {losses[options.steps]:.4f}, distance {length:.3f}, along {along:.3f}, off {noise:.3f}",
            flush=True,
        )
        axes.plot(losses.keys(), losses.values(), marker=marker, fillstyle="none", label=name)
    axes.set(xlabel="step", ylabel="held-out loss", title="DistilGPT-2 with AdamW, by number format")
    axes.legend()
    plt.savefig(options.plot, dpi=110)


if __name__ == "__main__":
    main()
