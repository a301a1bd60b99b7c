"""Layouts, moved tensors and bad operands: what kernels that write through addresses must get right."""

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

import stepfuse
from stepfuse.backends.cpu.job import SMALLEST_CHUNK

from catalogue import every_case, only
from harness import (
    SHAPES,
    Twins,
    assert_identical,
    assert_near,
    clones,
    make_params,
    random_grads,
    refused,
    snapshot,
    step,
    wide,
)


@every_case
def test_any_layout_gives_the_plain_result(case, device):
    buffer = torch.randn(8, 12, device=device)
    untouched = buffer[:, 8:].clone()
    conv = torch.randn(4, 3, 2, 5, device=device).contiguous(memory_format=torch.channels_last)
    misaligned = torch.randn(65, device=device)[1:].view(2, 32)
    params = [
        torch.nn.Parameter(each)
        for each in (buffer[:, :4], buffer[:, 4:8], conv, misaligned, torch.randn(6, 3, device=device).t())
    ]
    twins = Twins(case, params)
    twins.step()
    twins.step([torch.randn_like(param) for param in params])
    twins.step(
        [
            torch.randn(param.shape[-1], device=device).expand(param.shape)
            + torch.eye(*param.shape[-2:], device=device)
            for param in params
        ]
    )
    twins.check()
    assert_identical(buffer[:, 8:], untouched)


def test_an_expanded_gradient_is_read_in_full(device):
    (param,) = make_params([(4, 40)], device=device)
    expected = param.detach() - 2
    step(stepfuse.SGD([param], lr=1.0), [torch.tensor(2.0, device=device).expand(4, 40)])
    assert_identical(param.detach(), expected)


@only("Adadelta", "LARS")
def test_harmless_strides_stay_on_the_direct_path(case):
    params = [
        *make_params([(4, 1, 100)]),
        torch.nn.Parameter(torch.randn(4, 3, 2, 2).contiguous(memory_format=torch.channels_last)),
    ]
    twins = Twins(case, params)
    twins.step([torch.randn(400).as_strided((4, 1, 100), (100, 7, 1)), torch.randn_like(params[1])])
    twins.check()
    assert "cpu, fused" in twins.ours.explain()
    assert "copied" not in twins.ours.explain()


@every_case
def test_every_element_is_updated_once(case, device):
    sizes = [0, 1, 7, 0, 64, 67, 4095, 4097]
    shapes = [*case.shapes([*((size,) for size in sizes), ()]), (0, 3), (3, 0)]
    if case.is_matrix_rule:  # torch divides by the size
        shapes = [shape for shape in shapes if 0 not in shape]
    twins = Twins(case, make_params(shapes, device=device))
    twins.step(steps=2)
    twins.check()


@every_case
def test_chunk_borders_and_threads_change_nothing(case):
    params = make_params([(1, SMALLEST_CHUNK - 1), (1, SMALLEST_CHUNK + 1), (301, 700)])
    twins, serial = Twins(case, params), case.make(clones(params))
    threads = torch.get_num_threads()
    try:
        for _ in range(2):
            torch.set_num_threads(3)
            twins.step()
            torch.set_num_threads(1)
            step(serial, [param.grad for param in params])
            assert torch.get_num_threads() == 1
    finally:
        torch.set_num_threads(threads)
    for param, exact in zip(params, twins.wide_params, strict=True):
        # Among this many elements, a few meet a sum so near zero that float32 gets its sign or size wrong.
        assert (wide(param) - exact).abs().gt(5e-6 * exact.abs().max()).sum() <= 8
    if case.name != "Muon":  # torch's products depend on its threads
        assert_identical(snapshot(serial), snapshot(twins.ours))


@every_case
def test_empty_tensors_alone_are_stepped(case, device):
    optimizer = case.make(make_params([(0, 4), (4, 0)], device=device))
    step(optimizer)
    filled = case.make(make_params([(2, 4), (4, 2)], device=device))
    step(filled)
    ours, expected = (
        [
            {key: value.item() if key == "step" else value.dim() for key, value in state.items()}
            for state in each.state.values()
        ]
        for each in (optimizer, filled)
    )
    assert len(ours) == 2 and ours == expected


@every_case
def test_moved_tensors_are_followed(case, device):
    params = make_params(case.shapes(SHAPES), device=device)
    twins = Twins(case, params)
    twins.step()
    old = params[0].data
    stale = old.clone()
    params[0].data = old.clone()
    twins.step()
    assert_identical(old, stale)
    for key, value in twins.ours.state[params[1]].items():
        twins.ours.state[params[1]][key] = value.clone()
    twins.step()
    params[2].data = params[2].data.contiguous(memory_format=torch.channels_last)
    twins.step()
    for param in params:
        param.grad, param.data = None, param.data.double()
    twins.step()
    twins.check(5e-6)
    assert all(value.dtype is torch.float64 for value in twins.ours.state[params[0]].values() if value.dim())


@every_case
def test_counts_are_per_tensor(case, device):
    twins = Twins(case, make_params(case.shapes(SHAPES), device=device))
    for present in ("100", "101", "000", "011", "110", "111"):
        twins.step(
            [grad if flag == "1" else None for grad, flag in zip(random_grads(twins.params), present, strict=True)]
        )
        twins.check()


@every_case
def test_gradients_are_only_read_and_versions_advance(case, device):
    params = make_params(case.shapes(SHAPES[:2]), device=device)
    loss = sum(param.square().sum() for param in params)
    loss.backward(retain_graph=True)
    before = [param.grad.clone() for param in params]
    case.make(params).step()
    assert_identical([param.grad for param in params], before)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@every_case
def test_wrong_shaped_state_is_refused(case):
    params = make_params([(8, 8), (8, 8)])
    optimizer = case.make(params)
    step(optimizer)
    state = optimizer.state[params[1]]
    key = next(key for key, value in state.items() if value.dim())
    state[key] = torch.zeros(8)
    with refused(optimizer, ValueError, f"parameter 1 of group 0: state '{key}' has shape"):
        step(optimizer)


@every_case
@pytest.mark.parametrize("victim", ["parameter", "gradient", "state"])
def test_freed_storage_is_refused(case, victim):
    params = [*make_params([(4, 4)]), torch.nn.Parameter(torch.randn(5, 4)[1:])]
    optimizer = case.make(params)
    step(optimizer)
    params[1].grad = torch.randn(5, 4)[1:]
    state = next(value for value in optimizer.state[params[1]].values() if value.dim())
    before = params[0].clone()
    {"parameter": params[1], "gradient": params[1].grad, "state": state}[victim].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"parameter 1 of group 0: the storage of .* has been freed"):
        optimizer.step()
    assert_identical(params[0].detach(), before.detach())


def test_bad_operands_are_named():
    good, bad = make_params([(4,), (4,)])
    optimizer = stepfuse.Adam([("good", good), ("bad", bad)])
    step(optimizer)
    bad.grad.data = torch.zeros(5)
    with refused(optimizer, ValueError, r"parameter 'bad': its shape is \(4,\), but its gradient's is \(5,\)"):
        optimizer.step()
    whole = torch.ones(3, dtype=torch.int32)
    with pytest.raises(ValueError, match=r"dtype is torch\.int32"):
        step(stepfuse.Adam([whole]), [whole.clone()])


def test_an_idle_parameter_may_be_offloaded():
    params = make_params([(4,), (4,)])
    optimizer = stepfuse.Adam(params)
    step(optimizer)
    params[1].data = torch.empty(0)
    step(optimizer, [torch.ones(4), None])
    assert [optimizer.state[param]["step"] for param in params] == [2, 1]


@only("Adadelta", "NAdam", "SparseAdam", "LARS", "AdamW")
def test_wrapper_subclasses_and_meta_tensors_run_eagerly(case):
    (plain,) = make_params([(4, 4)])
    wrapped = torch.nn.Parameter(TwoTensor(plain.detach().clone(), plain.detach().clone()))
    a, b = case.make([plain]), case.make([wrapped])
    for _ in range(2):
        (grad,) = step(a)
        step(b, [TwoTensor(grad, grad.clone())])
    assert_near(wrapped.b, plain, 1e-6)
    assert "eager, because TwoTensor" in b.explain()

    meta = case.make(make_params([(4, 4)], device="meta"))
    step(meta)
    assert "no kernels for meta" in meta.explain()


def test_a_parameter_subclass_that_adds_nothing_is_fused():
    class Tagged(torch.nn.Parameter):
        pass

    assert "cpu, fused" in stepfuse.Adam([Tagged(torch.ones(3))]).explain()


@every_case
def test_a_dense_step_allocates_nothing_in_proportion(case):
    params = make_params([(300, 400)])
    optimizer = case.make(params)
    step(optimizer)
    with torch.profiler.profile(profile_memory=True) as profile:
        optimizer.step()
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    assert allocated == 0 or case.name in ("Muon", "SOAP")
    assert any(event.name == f"Optimizer.step#{case.name}.step" for event in profile.events())


def test_offsets_are_64_bit():
    """The table is untouched address space, so only the rows that are stepped take memory."""
    rows, width = 2**21 + 2, 1024
    table = torch.nn.Parameter(torch.empty(rows, width))
    table.data[[1, -1]] = 1.0
    step(
        stepfuse.SGD([table], lr=0.5),
        [torch.sparse_coo_tensor([[rows - 1]], torch.ones(1, width), table.shape, check_invariants=True)],
    )
    assert table[-1].eq(0.5).all()
    assert table[1].eq(1).all()


def test_a_dense_tensor_past_two_to_the_31():
    param = torch.empty(2**31 + 100, dtype=torch.bfloat16)
    param[-200:] = 1.0
    # The parameter is its own gradient, to halve the memory.
    stepfuse.functional.sgd(
        [param], [param], [], weight_decay=0, momentum=0, lr=0.5, dampening=0, nesterov=False, maximize=False
    )
    assert param[-200:].eq(0.5).all()


@only("Adam", "Adagrad")
def test_changes_between_preinitialize_and_the_first_step_are_seen(case):
    twins = Twins(case, make_params([(3, 2), (64,)]))
    twins.ours.preinitialize()
    twins.params[0].data = twins.params[0].data.t().contiguous().t()
    state = twins.ours.state[twins.params[1]]
    state.update({key: value.double() if value.dim() else value.long() for key, value in state.items()})
    twins.step(steps=2)
    twins.check()

    twins.ours.preinitialize()
    state[list(state)[-1]] = torch.zeros(8)
    with refused(twins.ours, ValueError, "has shape"):
        step(twins.ours)
