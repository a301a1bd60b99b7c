"""Fine-tune DistilGPT-2 on a text file with NAdam, from stepfuse and from torch, and compare the loops' speed."""

import argparse
import statistics
import time
from pathlib import Path

import torch
from tqdm import trange
from transformers import AutoModelForCausalLM, AutoTokenizer

import stepfuse


class Run:
    def __init__(self, library, options):
        # Without dropout, both runs do the same arithmetic.
        self.model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(options.device).eval()
        self.optimizer = library.NAdam(self.model.parameters(), lr=options.lr)
        self.loop_times, self.step_times = [], []

    def now(self):
        if self.model.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def train_on(self, batch):
        start = self.now()
        self.model(batch, labels=batch).loss.backward()
        before_step = self.now()
        self.optimizer.step()
        self.step_times.append(self.now() - before_step)
        self.optimizer.zero_grad()
        self.loop_times.append(self.now() - start)

    @torch.no_grad()
    def loss_on(self, batch):
        return self.model(batch, labels=batch).loss.item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--length", type=int, default=64, help="tokens per sequence")
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--save", type=Path, help="a folder for the model that stepfuse trained")
    options = parser.parse_args()

    text, tokenizer = options.text.read_text("utf-8-sig"), AutoTokenizer.from_pretrained(options.model)
    ids = torch.tensor(tokenizer(text, verbose=False)["input_ids"], device=options.device)
    if len(ids) < 2 * options.length:
        parser.error(f"{options.text} has {len(ids)} tokens, and needs at least {2 * options.length}")
    rows = ids[: len(ids) // options.length * options.length].view(-1, options.length)
    held = min(max(len(rows) // 10, 1), 16)
    training, held_out = rows[:-held], rows[-held:]

    runs = {"stepfuse": Run(stepfuse, options), "torch": Run(torch.optim, options)}
    before = runs["torch"].loss_on(held_out)
    torch.manual_seed(0)
    for step in trange(options.steps, leave=False):
        batch = training[torch.randint(len(training), (options.batch,))]
        for run in list(runs.values())[:: 1 if step % 2 else -1]:  # neither always goes first
            run.train_on(batch)
    loops = {name: statistics.median(run.loop_times) for name, run in runs.items()}
    for name, run in runs.items():
        share = statistics.median(run.step_times) / loops[name]
        print(
            f"{name:<9} held-out loss {before:.3f} -> {run.loss_on(held_out):.3f}, "
            f"{loops[name] * 1e3:.0f} ms a batch, {share:.0%} of it in the optimizer"
        )
    print(f"The loop is {loops['torch'] / loops['stepfuse']:.2f}x as fast.")
    if options.save:
        runs["stepfuse"].model.save_pretrained(options.save)
        tokenizer.save_pretrained(options.save)


if __name__ == "__main__":
    main()
