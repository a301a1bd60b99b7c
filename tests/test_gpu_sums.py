"""The Triton back end's reductions and tiles, on programs and shapes that no rule makes."""

import math
import weakref

import numpy as np
import pytest
import torch

from stepfuse.backends.gpu import walks
from stepfuse.backends.gpu.runner import GpuRunner
from stepfuse.backends.runner import BatchMember, Geometry, Operands
from stepfuse.graph.nodes import GRAD, Level, level_shape, node, slot
from stepfuse.graph.stages import program
from stepfuse.graph.values import Value, cast
from stepfuse.graph.vocabulary import shared

on_gpu_back_ends = pytest.mark.parametrize(
    "backend", [pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("triton", "gpu")]
)


def member_of(position, shape):
    geometry = Geometry(math.prod(shape), math.prod(shape[:-2]), *shape[-2:], math.prod(shape), shape[0], *shape[-2:])
    return BatchMember(0, position, geometry, torch.Size(shape), None, np.array([0, position, *geometry]).tobytes())


def reduction(op, value, level=Level.TENSOR):
    return node(op, (value,), torch.float64 if level is Level.TENSOR else value.dtype, level)


def run(source, values, tensors, device):
    """The runner of a program that stores `values` of the slot `source`, and each one's results for each tensor."""
    targets = [
        slot(f"result{at}", each.dtype, Level.ROW if each.level is Level.MATRIX else each.level)
        for at, each in enumerate(values)
    ]
    results = [
        [torch.full(level_shape(to.level, each.shape), 7.0, dtype=to.dtype, device=device) for each in tensors]
        for to in targets
    ]
    operands = [each.to(device) for each in tensors] + [each for column in results for each in column]
    members = [member_of(at, each.shape) for at, each in enumerate(tensors)]
    runner = GpuRunner(
        program((source, *targets), dict(zip(targets, values, strict=True))), members, operands[0].device
    )
    runner.bind(Operands(operands, [each.data_ptr() for each in operands], (), [{}]))
    runner.run(range(len(runner.program.stages)), {})
    return runner, [[each.cpu() for each in column] for column in results]


@pytest.mark.parametrize(
    "shapes",
    [
        [(0, 5), (3, 0), (0, 2, 3), (2, 0, 3), (1, 1)],
        [(70, 3, 3), (300, 1, 1), (2, 35, 8), (3, 2, 33)],
        [(2, 520), (9000, 1)],
    ],
    ids=["empty", "stacked", "long"],
)
@on_gpu_back_ends
def test_sums_of_rows_columns_and_matrices(shapes, backend, use_backend):
    x, tensors = slot(GRAD, torch.float64), [torch.randn(shape, dtype=torch.float64) for shape in shapes]
    rows, columns = reduction("square_sum", x, Level.ROW), reduction("sum", x, Level.COLUMN)
    matrices = reduction("sum", rows, Level.MATRIX)
    mixed = (Value(x) * Value(rows) + Value(columns) - Value(matrices)).node
    runner, results = run(x, [rows, columns, matrices, mixed, reduction("sum", columns)], tensors, use_backend(backend))
    for each, *got in zip(tensors, *results, strict=True):
        row, column = each.square().sum(-1, keepdim=True), each.sum(-2, keepdim=True)
        matrix = row.sum(-2, keepdim=True)
        expected = [row, column, matrix.expand_as(row), each * row + column - matrix, each.sum()]
        torch.testing.assert_close(got, expected, rtol=1e-11, atol=1e-10)
    assert torch.equal(runner.reduced(columns).cpu(), torch.cat([each.flatten() for each in results[1]]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@on_gpu_back_ends
def test_squares_neither_overflow_nor_vanish(dtype, backend, use_backend):
    tensors = [(torch.randn(1, 1100) * scale).to(dtype) for scale in (1e37, 1e25, 1, 1e-15, 1e-36, 0)]
    x = slot(GRAD, dtype)
    squares = reduction("square_sum", cast(Value(x), torch.float32).node)
    runner, (results,) = run(x, [squares], tensors, use_backend(backend))
    expected = [each.double().square().sum() for each in tensors]
    torch.testing.assert_close(results, expected, rtol=1e-12 if dtype is torch.float32 else 5e-7, atol=0)
    assert runner.total(squares).item() == pytest.approx(sum(results).item(), rel=1e-14)


@on_gpu_back_ends
def test_a_very_tall_column(backend, use_backend):
    x, tall = slot(GRAD, torch.float32), torch.randint(8, (270_000, 1)).float()
    _, [[result]] = run(x, [reduction("sum", x, Level.COLUMN)], [tall], use_backend(backend))
    assert result == tall.sum()


@on_gpu_back_ends
def test_a_maximum_passes_on_nan(backend, use_backend):
    tensors = [-1 - torch.rand(1, size) for size in (0, 5, 9000, 9000, 3)]
    tensors[3][0, 17], tensors[4][0, 1] = math.nan, math.inf
    x = slot(GRAD, torch.float32)
    _, (results,) = run(x, [reduction("max", x)], tensors, use_backend(backend))
    expected = torch.tensor([-math.inf, *(each.max() for each in tensors[1:])], dtype=torch.float64)
    torch.testing.assert_close(torch.stack(results), expected, rtol=0, atol=0, equal_nan=True)


@on_gpu_back_ends
def test_a_shared_number_is_read_in_place_and_let_go(backend, use_backend):
    result = torch.zeros(1, 3, device=use_backend(backend))
    number, target = torch.tensor(2.5, device=result.device), slot("result", torch.float32)
    filling = program((target,), {target: cast(shared("number"), torch.float32).node})
    runner = GpuRunner(filling, [member_of(0, result.shape)], result.device)
    runner.bind(Operands([result], [result.data_ptr()], (), [{}]))
    runner.run(filling.writing, {"number": number})
    runner.release()
    assert result.eq(2.5).all()
    watched = weakref.ref(number), weakref.ref(result)
    del number, result
    assert [each() for each in watched] == [None, None]


@pytest.mark.parametrize("level", [Level.COLUMN, Level.BLOCK], ids=lambda level: level.value)
def test_rows_of_any_width_take_at_most_two_lanes_per_element(level):
    x = slot(GRAD, torch.float32)
    value = reduction("sum", x, level) if level is Level.COLUMN else node("block_max", (x,), x.dtype, level)
    summing = program((x,), {slot("result", x.dtype, level): value})
    shapes = [(1, 2048, width) for width in range(1, 1100)]
    if level is Level.COLUMN:
        shapes += [(4096, height, width) for height in (1, 3, 5, 33, 65) for width in (1, 3, 5, 17, 33, 129, 257)]
    geometry = dict(zip(("matrices", "height", "width"), np.array(shapes).T, strict=True))
    way = walks.walk_of(summing, summing.stages[0])
    table = np.zeros((len(shapes) + 1, len(way.fields)), np.int64)
    assert len(walks.dense_chunks(summing, way, geometry, table).launches) == 9
    entry = dict(zip(way.fields, table[:-1].T, strict=True))
    lanes = entry["chunks"] * walks.PER_THREAD * walks.WARP_SIZE * -(-entry["height"] // entry["strips"])
    assert (lanes <= 2 * entry["matrices"] * entry["height"] * entry["width"]).all()
