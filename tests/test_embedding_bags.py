"""stepfuse.nn beside torch's EmbeddingBag."""

import copy
import io
import runpy

import pytest
import torch

import stepfuse
from stepfuse.nn import EmbeddingBag, EmbeddingBags

from harness import ROOT, TOLERANCE, assert_identical, assert_near, refused

IDS, OFFSETS = torch.tensor([3, 1, 3, 0, 8, 3, 2, 2]), torch.tensor([0, 3, 3, 7])


def twins(width=5, device="cpu", dtype=torch.float32, **options):
    options = {"mode": "sum", "sparse": True, "device": device, "dtype": dtype, **options}
    ours, theirs = EmbeddingBag(9, width, **options), torch.nn.EmbeddingBag(9, width, **options)
    theirs.load_state_dict(ours.state_dict())
    return ours, theirs


def loss_of(module, ids=IDS):
    return module(ids, OFFSETS).sin().sum()


def is_pooled(module):
    return all(getattr(each.grad, "is_pooled", False) for each in module.parameters())


def dense_grad(module):
    return module.weight.grad.to_dense()


@pytest.mark.parametrize(
    ("width", "options", "weighted"),
    [
        (1, {}, False),
        (100, {"mode": "mean"}, False),
        (300, {"padding_idx": 3}, True),
        (16, {"mode": "mean", "padding_idx": -6}, False),
    ],
)
def test_training_is_torchs(width, options, weighted, device):
    modules = twins(width, device, **options)
    optimizers = (
        stepfuse.SparseAdam(modules[0].parameters(), 0.1, eps=0.1),
        torch.optim.SparseAdam(modules[1].parameters(), 0.1, eps=0.1),
    )
    for ids, offsets in ((IDS, OFFSETS), (IDS.int().repeat(10).view(5, 16), None), (IDS[:0], OFFSETS * 0)):
        weights, results = torch.randn(ids.shape, device=device), []
        for module, optimizer in zip(modules, optimizers, strict=True):
            own = weights.clone().requires_grad_(len(ids) > 0) if weighted else None
            optimizer.zero_grad()
            output = module(ids.to(device), offsets if offsets is None else offsets.to(device), own)
            output.sin().sum().backward()
            optimizer.step()
            results.append([output, module.weight, *([own.grad] if weighted and len(ids) else [])])
        assert is_pooled(modules[0])
        for ours, theirs in zip(*results, strict=True):
            assert_near(ours, theirs, 2e-5)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_other_dtypes_round_once(dtype):
    ours, _ = twins(70, dtype=dtype)
    exact = torch.nn.functional.embedding_bag(IDS, ours.weight.double(), OFFSETS, mode="sum")
    assert_near(ours(IDS, OFFSETS), exact.to(dtype), TOLERANCE[dtype] if dtype is torch.float64 else 0)
    before = ours.weight.detach().clone()
    ours(IDS, OFFSETS).sum().backward()
    stepfuse.SGD(ours.parameters(), 0.25).step()
    assert is_pooled(ours)
    assert_near(ours.weight, before.double() - 0.25 * IDS.bincount()[:, None], torch.finfo(dtype).eps)


@pytest.mark.parametrize("mode", ["sum", "mean"])
@pytest.mark.parametrize("ragged", [False, True])
def test_many_tables(mode, ragged):
    ours, batch = EmbeddingBags([(50, 7), (3000, 64), (9, 130)], mode, dtype=torch.float64), 300
    theirs = [
        torch.nn.EmbeddingBag.from_pretrained(each.detach().clone(), False, mode=mode, sparse=True)
        for each in ours.parameters()
    ]
    lengths = torch.randint(20, (3, batch)) if ragged else torch.full((3, batch), 10)
    ids = [torch.randint(len(table.weight), (int(own.sum()),)) for table, own in zip(theirs, lengths, strict=True)]
    weights = [torch.randn(len(each), dtype=torch.float64) if mode == "sum" else None for each in ids]
    expected = torch.cat(
        [table(ids[at], lengths[at].cumsum(0) - lengths[at], weights[at]) for at, table in enumerate(theirs)], 1
    )
    shape = (-1,) if ragged else (3, batch, 10)
    offsets = torch.cat([torch.zeros(1), lengths.flatten().cumsum(0)]).int() if ragged else None
    output = ours(torch.cat(ids).view(shape), offsets, torch.cat(weights).view(shape) if mode == "sum" else None)
    assert_near(output, expected, 1e-11)
    for result, params in ((output, ours.parameters()), (expected, [each.weight for each in theirs])):
        result.sin().sum().backward()
        stepfuse.RowwiseAdagrad(params, 0.1).step()
    assert is_pooled(ours)
    for param, table in zip(ours.parameters(), theirs, strict=True):
        assert_near(param, table.weight, 1e-11)
    assert ours(torch.zeros(3, 0, 2, dtype=torch.int64)).shape == (0, 201)
    assert ours(torch.zeros(3, 2, 0, dtype=torch.int64)).count_nonzero() == 0


def accumulated(module):
    loss_of(module).backward()
    module(IDS.view(2, 4), per_sample_weights=torch.arange(8.0).view(2, 4)).sum().backward()


def used_twice(module):
    (loss_of(module) * loss_of(module, IDS.flip(0))).backward()


def zeroed_in_place(module):
    for foreach in (False, True):
        loss_of(module).backward()
        module.weight.grad.coalesce()
        torch.optim.SGD(module.parameters(), foreach=foreach).zero_grad(set_to_none=False)
    loss_of(module, IDS.flip(0)).backward()


def with_reused_buffers(module):
    ids, offsets, weights, grad = IDS.clone(), OFFSETS.clone(), torch.ones(8), torch.ones(4, 5)
    module(ids, offsets, weights).backward(grad)
    for buffer in (ids, offsets, weights, grad) if isinstance(module, EmbeddingBag) else ():  # torch's keeps the ids
        buffer.fill_(99)


def clipped(module):
    loss_of(module).backward()
    assert stepfuse.clip_grad_norm_(module.parameters(), 0.5) > 0.5


def with_a_hook_afterwards(module):
    seen = []
    module.weight.register_post_accumulate_grad_hook(lambda param: seen.append(param.grad.shape))
    loss_of(module).backward()
    assert seen == [module.weight.shape]


def compiled(module):
    torch.compile(loss_of, backend="aot_eager", fullgraph=True)(module).backward()


def checkpointed(module):
    torch.utils.checkpoint.checkpoint(loss_of, module, use_reentrant=False).backward()


def with_a_tensor_hook(module):
    module.weight.register_hook(lambda grad: grad * 2)
    loss_of(module).backward()


def tied_to_a_dense_use(module):
    (loss_of(module) + module.weight.square().sum()).backward()
    loss_of(module).backward()


def tied_to_a_sparse_use(module):
    (torch.nn.functional.embedding(IDS, module.weight, sparse=True).sum() + loss_of(module)).backward()


def edited(module):
    loss_of(module).backward()
    module.weight.grad._values().clamp_(-0.5, 0.5)
    module.weight.grad /= 2
    module.weight.grad.data = module.weight.grad.data * 3
    loss_of(module).backward()


def converted(module):
    loss_of(module).backward()
    assert module.double().weight.grad.dtype is torch.float64


def through_autograd_grad(module):
    (grad,) = torch.autograd.grad(loss_of(module), module.weight)
    other = torch.ones((), requires_grad=True)
    (loss_of(module) * other).backward(inputs=[other])
    assert module.weight.grad is None
    module.weight.grad = grad


def copied(module):
    loss_of(module).backward()
    torch.save(copy.deepcopy(module.weight.grad), file := io.BytesIO())
    assert "nnz=8" in repr(module.weight.grad)
    module.weight.grad = torch.load(io.BytesIO(file.getvalue()), weights_only=True)


STAYING_POOLED = [
    accumulated,
    used_twice,
    zeroed_in_place,
    with_reused_buffers,
    clipped,
    with_a_hook_afterwards,
    checkpointed,
]
EXPANDING = [
    with_a_tensor_hook,
    tied_to_a_dense_use,
    tied_to_a_sparse_use,
    edited,
    compiled,
    converted,
    through_autograd_grad,
    copied,
]


@pytest.mark.parametrize("loop", STAYING_POOLED + EXPANDING, ids=lambda each: each.__name__)
def test_code_around_the_module_sees_torchs_gradient(loop):
    ours, theirs = twins()
    for module in (ours, theirs):
        loop(module)
        stepfuse.SGD(module.parameters(), 0.25).step()
    assert is_pooled(ours) == (loop in STAYING_POOLED)
    assert ours.weight.grad.layout is theirs.weight.grad.layout
    assert_near(ours.weight, theirs.weight, 5e-6)
    assert_near(dense_grad(ours), dense_grad(theirs), 5e-6)


@pytest.mark.parametrize(
    "make",
    [
        torch.optim.SparseAdam,
        torch.optim.Adagrad,
        lambda params: torch.optim.SGD(params, momentum=0.9),
        stepfuse.LAMB,
        lambda params: stepfuse.SparseAdam(params, max_grad_norm=0.1, fused=True),
    ],
)
@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_any_optimizer_under_a_grad_scaler(make):
    modules = twins()
    for module in modules:
        optimizer, scaler = make(module.parameters()), torch.amp.GradScaler("cpu")
        for factor in (1, torch.inf, 1):
            optimizer.zero_grad()
            scaler.scale(loss_of(module) * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 2**15
    assert_near(modules[0].weight, modules[1].weight, 5e-6)


def test_stepping_in_backward():
    ours, theirs = twins()
    with stepfuse.SGD(ours.parameters(), 0.25).step_in_backward():
        used_twice(ours)
    used_twice(theirs)
    assert_near(ours.weight, theirs.weight - 0.25 * dense_grad(theirs), 5e-6)


@pytest.mark.parametrize("options", [{"mode": "max", "sparse": False}, {"sparse": False}, {"max_norm": 1.0}])
def test_what_has_no_pooled_form_is_torchs(options):
    ours, theirs = twins(**options)
    for module in (ours, theirs):
        loss_of(module).backward()
    assert_identical((ours.weight, dense_grad(ours)), (theirs.weight, dense_grad(theirs)))


@pytest.mark.parametrize(
    ("ids", "offsets", "message"),
    [
        ([1, 2, 3, 4], [0, 1, 2, 3, 4], "table 1: id 4 is out of range for its 4 rows"),
        ([1, -1, 3, 0], [0, 1, 2, 3, 4], "table 0: id -1 is out of range"),
        ([1, 2, 3, 0], [1, 1, 2, 3, 4], "table 0: offsets must start at 0"),
        ([1, 2, 3, 0], [0, 1, 2, 3, 5], "table 1: offsets must end at the number of ids"),
        ([1, 2, 3, 0], [0, 1, 3, 2, 4], "table 1: the offsets of bag 0 run from 3 to 2"),
        ([1, 2, 3, 0], [0, 2**40, 2, 3, 4], "table 0: the offsets of bag 0"),
        ([1, 2, 3, 0], [0, 1, 2, 4], r"2 \* batch \+ 1 offsets"),
        ([1.0], [0, 1, 1], "ids must be int64 or int32"),
    ],
)
@pytest.mark.parametrize("backend", ["cpu", "eager"])
def test_bad_bags_are_refused(ids, offsets, message, backend, use_backend):
    use_backend(backend)
    module = EmbeddingBags([(9, 5), (4, 3)])
    with refused(stepfuse.SparseAdam(module.parameters()), ValueError, message):
        module(torch.tensor(ids), torch.tensor(offsets))


@pytest.mark.parametrize("options", [{}, {"sparse": False}, {"mode": "max"}])
def test_a_lone_table_is_named_by_its_size(options):
    with pytest.raises(RuntimeError, match=r"EmbeddingBag\(9, 5\): id 9 is out of range"):
        twins(**options)[0](IDS + 1, OFFSETS)


def test_many_tables_stay_pooled_in_a_compiled_model():
    module, ids = EmbeddingBags([(9, 4)] * 2), IDS.view(2, 2, 2)
    torch.compile(lambda ids: module(ids + 0).sum(), backend="aot_eager")(ids).backward()
    assert is_pooled(module)
    assert_identical(dense_grad(module.tables[1])[:, 0], ids[1].flatten().bincount().float())


def test_the_example_learns():
    accuracy, guess = runpy.run_path(str(ROOT / "examples" / "classify.py"))["train"](epochs=2)
    assert accuracy > 1.5 * guess


def test_tall_tables_get_a_kernel_for_their_width():
    modules = (
        EmbeddingBag(9000, 150, mode="sum", sparse=True),
        torch.nn.EmbeddingBag(9000, 150, mode="sum", sparse=True),
    )
    modules[1].load_state_dict(modules[0].state_dict())
    ids, grad = (9000 * torch.rand(300, 20) ** 4).long(), torch.randn(300, 150)
    outputs, optimizer = [module(ids) for module in modules], stepfuse.RowwiseAdagrad(modules[0].parameters(), 0.1)
    torch.autograd.backward(outputs, [grad, grad])
    optimizer.step()
    dense = dense_grad(modules[1])
    assert_near(*outputs, 5e-6)
    assert_near(
        modules[0].weight, modules[1].weight - 0.1 * dense / (dense.square().mean(1, True).sqrt() + 1e-10), 5e-6
    )
    assert "width = 150" in optimizer.explain(code=True)


def test_a_strided_gradient_reaches_each_table():
    module, grad = EmbeddingBags([(700, 130)] * 3), torch.randn(700, 400)[:, 5:395]
    module(torch.arange(700).expand(3, 700)[..., None]).backward(grad)
    assert_identical(torch.cat([each.grad.to_dense() for each in module.parameters()], 1), grad)


def test_tables_may_change_between_calls():
    module, ids = EmbeddingBags([(9, 4)] * 2), IDS.view(2, 2, 2)
    for replace in (torch.clone, lambda old: old.t().contiguous().t(), lambda old: old[:, :2], torch.Tensor.double):
        module.tables[1].weight.data = replace(module.tables[1].weight.data + 1)
        expected = torch.cat([table[own].sum(1) for table, own in zip(module.parameters(), ids, strict=True)], 1)
        assert_near(module(ids), expected, 5e-6)
    module.tables[1].weight.data = torch.zeros(3, 4)
    with pytest.raises(IndexError, match="table 1: id 8"):
        module(ids)


def test_the_gradient_has_no_row_for_each_id():
    module = EmbeddingBag(9, 64, sparse=True)
    module(torch.randint(9, (4, 1000))).sum().backward()
    index, values = module.weight.grad.entries()
    assert (values.shape, index.ids.nbytes + index.sources.nbytes, index.weights) == ((4, 64), 12 * 4000, None)


def test_a_large_gradients_memory_is_reused_only_when_it_is_free():
    module, ids = stepfuse.nn.EmbeddingBags([(2, 512)]), torch.zeros(1, 2048, 1, dtype=torch.int64)
    (table,) = module.parameters()

    def backward(value):
        module(ids).backward(torch.full((2048, 512), value))
        return table.grad._parts[-1][1].data_ptr()

    first = backward(1.0)
    kept, table.grad = table.grad, None
    second, third = backward(2.0), backward(4.0)
    assert len({first, second, third}) == 3
    assert [each.to_dense()[0, 0].item() for each in (kept, table.grad)] == [2048, 6 * 2048]
    table.grad = None
    assert backward(1.0) == third
