"""Forward, backward and step of embedding bags, against FBGEMM and torch. These are compare.py's `embeddings`."""

from functools import partial
from itertools import cycle

import torch

import stepfuse
from stepfuse.bench.harness import OURS, Race
from stepfuse.bench.races import sparse

# Tables, rows, width, batch, bag.
SHAPES = [
    (8, 500_000, 64, 1024, 20),
    (1, 2_000_000, 100, 256, 100),
    (4, 200_000, 128, 512, 10),
    (16, 100_000, 32, 256, 40),
    (26, 200_000, 64, 2048, 1),
    (26, 10_000, 16, 128, 1),
]
LR, BATCHES = 0.01, 16


def batches(shape, skewed):
    """The same ids for every contender, and a gradient for the output."""
    tables, rows, width, batch, bag = shape
    random = torch.Generator().manual_seed(0)
    draws = torch.rand(BATCHES, tables, batch, bag, generator=random, dtype=torch.float64)
    # Zipf's law, with the popular rows spread over the table.
    ids = torch.randperm(rows, generator=random)[(rows**draws).long() - 1] if skewed else (rows * draws).long()
    return cycle(ids), torch.randn(batch, tables * width, generator=random)


def iteration(forward, optimizer, shape, skewed):
    ids, grad = batches(shape, skewed)

    def run():
        forward(next(ids)).backward(grad)
        if optimizer:
            optimizer.step()
            optimizer.zero_grad()

    return run


def with_stepfuse(cls, shape, skewed, _):
    module = stepfuse.nn.EmbeddingBags([shape[1:3]] * shape[0])
    return iteration(module, cls(module.parameters(), LR), shape, skewed)


def with_torch(shape, skewed, _):
    tables = torch.nn.ModuleList(torch.nn.EmbeddingBag(*shape[1:3], mode="sum", sparse=True) for _ in range(shape[0]))

    def forward(ids):
        return torch.cat([table(own) for table, own in zip(tables, ids, strict=True)], 1)

    return iteration(forward, torch.optim.SparseAdam(tables.parameters(), LR), shape, skewed)


def with_fbgemm(shape, skewed, _):
    """It updates the tables in its backward pass."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm

    tables, rows, width, batch, bag = shape
    specs = [(rows, width, fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU)] * tables
    rule = fbgemm.OptimType.EXACT_ROWWISE_ADAGRAD
    module = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(specs, optimizer=rule, learning_rate=LR, eps=1e-10)
    offsets = torch.arange(tables * batch + 1) * bag
    return iteration(lambda ids: module(ids.view(-1), offsets), None, shape, skewed)


def race(work, cls, peer_name, peer, shape, skewed):
    model = "{} x {:,} x {}, {:,} bags of {}".format(*shape) + (", skewed" if skewed else ", uniform")
    contenders = {OURS: partial(with_stepfuse, cls, shape, skewed), peer_name: partial(peer, shape, skewed)}
    # The contenders own their tables, so the harness's one weight stays as it is.
    return Race(work, model, [(1,)], contenders, moves_weights=False)


def embeddings():
    for shape in SHAPES:
        for skewed in (True, False):
            yield race("RowwiseAdagrad iteration", stepfuse.RowwiseAdagrad, "FBGEMM", with_fbgemm, shape, skewed)
    for shape in SHAPES[:4]:
        yield race("SparseAdam iteration", stepfuse.SparseAdam, "torch", with_torch, shape, skewed=True)
    yield race("SparseAdam iteration", stepfuse.SparseAdam, "torch", with_torch, SHAPES[2], skewed=False)
    yield from sparse([(50_000, 300), (50_000, 64)], count=2000)
