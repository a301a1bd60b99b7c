"""What a step keeps alive, and what its cost follows."""

import gc
import sys
import tracemalloc
import weakref
from contextlib import contextmanager

import pytest
import torch

import stepfuse
from stepfuse.backends.cpu.gradient_scan import gradient_scan
from stepfuse.tensors import memory, meta

from catalogue import every_case
from harness import SHAPES, Twins, make_params, random_grads, sparse_rows, step

SGD = dict(weight_decay=0, momentum=0.9, dampening=0, nesterov=False, maximize=False)


@contextmanager
def no_collector():
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@every_case
def test_zero_grad_frees_the_gradients(case, device):
    params = make_params([(4, 6), (6, 4), (4, 6)], device=device)
    optimizer = case.make(params, max_grad_norm=1.0, ema_decay=0.9)
    with no_collector():
        for _ in range(2):
            grads = [torch.randn_like(params[0]), torch.randn_like(params[0]).t(), sparse_rows(params[2], [1, 1])]
            step(optimizer, grads)
            storages = [weakref.ref(each.untyped_storage()) for each in (*grads[:2], grads[2]._values())]
            del grads
            optimizer.zero_grad()
            assert [each() is None for each in storages] == [True] * 3


@every_case
def test_a_dropped_optimizer_frees_its_tensors_at_once(case):
    with no_collector():
        params = make_params(case.shapes(SHAPES))
        optimizer = case.make(params, lr=(rate := torch.tensor(0.1)))
        step(optimizer)
        tensors = [
            weakref.ref(each) for each in (rate, params[0], params[0].grad, *optimizer.state[params[0]].values())
        ]
        del params, optimizer, rate
        assert all(each() is None for each in tensors)


def test_functional_forms_keep_no_setting():
    params, buffers = make_params(), [None] * 3
    with no_collector():
        stepfuse.functional.sgd(params, random_grads(params), buffers, lr=(rate := torch.tensor(0.1)), **SGD)
        kept = weakref.ref(rate)
        del rate
        assert kept() is None
    torch.utils.swap_tensors(params[0], torch.nn.Parameter(torch.zeros(2)))  # it refuses weakly referenced tensors


def test_nothing_outlives_a_model():
    def train_and_drop(width):
        params = make_params([(width, 3), (width,)])
        step(stepfuse.SGD(params))
        stepfuse.clip_grad_norm_(params, 1.0)
        stepfuse.functional.sgd(params, [param.grad for param in params], [None] * 2, lr=0.1, **SGD)

    def kept_after(widths):
        for width in widths:
            train_and_drop(width)
        gc.collect()
        sys._clear_type_cache()  # it holds the attribute names that torch has looked up
        return tracemalloc.get_traced_memory()[0]

    train_and_drop(1)
    tracemalloc.start()
    try:
        before = kept_after(range(2, 20))
        assert kept_after(range(20, 220)) - before < 200 * 10  # a plan alone takes thousands of bytes
    finally:
        tracemalloc.stop()


def calls_made(action):
    calls = []
    sys.setprofile(lambda _, event, __: calls.append(event) if event in ("call", "c_call") else None)
    try:
        action()
    finally:
        sys.setprofile(None)
    return len(calls)


@every_case
def test_idle_parameters_cost_only_the_look_at_their_gradient(case):
    counts = []
    for total in (100, 100, 1000):  # the first run compiles
        params = make_params([(2, 3)] * total)
        optimizer, calls = case.make(params), []
        for active in (params[:4], params[4:8], params[2:6], params[6:10]):
            optimizer.zero_grad()
            for param in active:
                param.grad = torch.ones_like(param)
            calls.append(calls_made(optimizer.step))
        counts.append(calls[1:])
    assert counts[1] == counts[2]


def test_the_native_scan_finds_every_gradient():
    class Tagged(torch.nn.Parameter):
        pass

    params = [*make_params([(2,)] * 200), torch.zeros(2), Tagged(torch.zeros(2)), Tagged(torch.zeros(2))]
    optimizer = stepfuse.SGD([{"params": params[:50]}, {"params": params[50:]}], lr=1.0)
    for active in ([0], [0, 49, 50, 199], [200, 201], [], range(203), [202]):
        optimizer.zero_grad()
        for at, param in enumerate(params):
            param.data.zero_()
            param.grad = torch.ones(2) if at in active else None
        optimizer.step()
        assert [at for at, param in enumerate(params) if param.any()] == list(active)
    assert gradient_scan(True)(params) == [201, 202]  # subclasses are left to Python
    assert gradient_scan(False)(params) == [202]


def test_low_addresses_take_the_quick_check(monkeypatch):
    """A Python that is not position-independent has its heap in the first megabytes."""
    grads = [torch.zeros(4), torch.zeros(8)[4:]]
    monkeypatch.setattr(torch.Tensor, "numel", None)  # only the careful check asks
    memory.check_not_freed(grads, [0x1000, 0x2010], "its gradient")
    monkeypatch.undo()
    with pytest.raises(meta.Refusal, match="freed"):
        memory.check_not_freed(grads, [0x1000, 16], "its gradient")


@every_case
def test_steps_need_no_tensor_guards(case, monkeypatch):
    monkeypatch.setattr(meta, "_TensorGuards", None)
    twins = Twins(case, make_params(case.shapes(SHAPES)))
    twins.step(steps=2)
    twins.params[2].data = twins.params[2].data.contiguous(memory_format=torch.channels_last)
    twins.step()
    twins.check()
