"""Train a small byte-level transformer on the standard library's source with Muon and with AdamW."""

import argparse
import sysconfig
from pathlib import Path

import torch
from tqdm import trange
from transformers import GPT2Config, GPT2LMHeadModel

import stepfuse

LENGTH, BATCH = 64, 16
RATES = (1e-3, 3e-3, 1e-2, 3e-2)
OPTIMIZERS = {
    "AdamW": lambda model, lr: stepfuse.AdamW(model.parameters(), lr, weight_decay=0.1),
    "Muon": lambda model, lr: stepfuse.Muon(stepfuse.muon_groups(model), lr, adjust_lr_fn="match_rms_adamw"),
}


def train(name, rate, steps, rows):
    torch.manual_seed(0)
    config = GPT2Config(
        vocab_size=256, n_positions=LENGTH, n_embd=96, n_layer=3, n_head=4, bos_token_id=0, eos_token_id=0
    )
    model = GPT2LMHeadModel(config).eval()  # no dropout
    optimizer = OPTIMIZERS[name](model, rate)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 30, 1 - step / steps))
    held_out, training = rows[:256], rows[256:]
    for step in trange(steps, desc=name, leave=False):
        batch = training[step * BATCH : (step + 1) * BATCH]
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    with torch.no_grad():
        return model(held_out, labels=held_out).loss.item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    steps = parser.parse_args().steps
    text = bytearray(b"".join(path.read_bytes() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))))
    rows = torch.frombuffer(text, dtype=torch.uint8)[: len(text) // LENGTH * LENGTH].view(-1, LENGTH).long()
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    for name in OPTIMIZERS:
        print(name, *(f"lr {rate}: {train(name, rate, steps, rows):.3f}" for rate in RATES), sep="  ", flush=True)


if __name__ == "__main__":
    main()
