"""A fastText-style classifier: which package of Python's standard library is a piece of source code from?

Each piece is two bags of hashed n-grams, its words and its pairs of words. The held-out pieces come from other files.
"""

import argparse
import re
import sysconfig
import time
import zlib
from itertools import accumulate, pairwise
from pathlib import Path

import torch
from torch.nn import functional as F
from tqdm import tqdm

import stepfuse

PACKAGES = [
    "asyncio", "concurrent", "ctypes", "email", "http", "importlib", "json", "logging", "multiprocessing", "unittest",
    "urllib", "xml",
]  # fmt: skip
LINES_PER_PIECE, ROWS, WIDTH = 20, 500_000, 32


def hashed(grams):
    return torch.tensor([zlib.crc32(gram.encode()) % ROWS for gram in grams], dtype=torch.int32)


def pieces_of(path, label):
    lines = path.read_text(errors="ignore").splitlines()
    for start in range(0, len(lines), LINES_PER_PIECE):
        words = re.findall(r"[a-z]+", " ".join(lines[start : start + LINES_PER_PIECE]).lower())
        if len(words) > 10:
            yield hashed(words), hashed(map(" ".join, pairwise(words))), label


def load():
    """The pieces to train on, and those of every fourth file."""
    training, held_out = [], []
    for label, package in enumerate(PACKAGES):
        paths = sorted(Path(sysconfig.get_path("stdlib"), package).rglob("*.py"))
        for number, path in enumerate(path for path in paths if "test" not in path.parts):
            (held_out if number % 4 == 3 else training).extend(pieces_of(path, label))
    return training, held_out


def collate(pieces):
    """Flat ids, table after table, with their offsets, and the labels."""
    words, pairs, labels = zip(*pieces, strict=True)
    bags = words + pairs
    return torch.cat(bags), torch.tensor([0, *accumulate(map(len, bags))]), torch.tensor(labels)


class Classifier(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bags = stepfuse.nn.EmbeddingBags([(ROWS, WIDTH)] * 2, mode="mean")
        self.head = torch.nn.Linear(2 * WIDTH, len(PACKAGES))
        for table in self.bags.parameters():
            torch.nn.init.zeros_(table)  # an n-gram that training never met then says nothing

    def forward(self, ids, offsets):
        return self.head(self.bags(ids, offsets))


def train(epochs=10, batch_size=64):
    """Returns the held-out accuracy, and that of always guessing the largest package."""
    torch.manual_seed(0)
    (training, held_out), model = load(), Classifier()
    optimizer = stepfuse.RowwiseAdagrad(model.parameters(), lr=0.2, max_grad_norm=1.0)
    batches = [batch.tolist() for _ in range(epochs) for batch in torch.randperm(len(training)).split(batch_size)]
    for batch in (progress := tqdm(batches, desc=f"{len(training):,} pieces")):
        ids, offsets, labels = collate([training[at] for at in batch])
        loss = F.cross_entropy(model(ids, offsets), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
    ids, offsets, labels = collate(held_out)
    with torch.no_grad():
        correct = model(ids, offsets).argmax(1) == labels
    return correct.float().mean().item(), labels.bincount().max().item() / len(labels)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    start = time.perf_counter()
    accuracy, guess = train(parser.parse_args().epochs)
    print(
        f"held out: {accuracy:.1%} correct (by a constant guess: {guess:.1%}), in {time.perf_counter() - start:.0f} s"
    )
