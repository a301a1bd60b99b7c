"""An exception at any call of a step leaves nothing behind that could make later steps wrong."""

import copy
import inspect
import itertools
import signal
import sys

import pytest
import torch

import stepfuse

from catalogue import BY_NAME, every_case
from harness import ROOT, assert_identical, make_params, params_of, run_python, snapshot, sparse_rows, step

SOURCE = str(ROOT / "src")


def was_interrupted(action, at):
    """Run `action`, with a KeyboardInterrupt at the `at`-th call that our code makes."""
    calls = itertools.count()

    def tracer(frame, event, _):
        is_ours = frame.f_back and frame.f_back.f_code.co_filename.startswith(SOURCE)
        # Python throws away what is raised as a generator closes or a weak reference dies.
        is_heard = not frame.f_code.co_flags & inspect.CO_GENERATOR and "weakref" not in frame.f_code.co_filename
        if is_ours and is_heard and next(calls) == at:
            raise KeyboardInterrupt

    sys.settrace(tracer)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


def gradients(params, kinds):
    make = {
        "d": torch.randn_like,
        "t": lambda param: torch.randn_like(param.t().contiguous()).t(),
        "s": lambda param: sparse_rows(param, [1, 0, 1]),
        "-": lambda _: None,
    }
    return [make[kind](param) for kind, param in zip(kinds, params, strict=True)]


def sweep(make, history, interrupted, later, change=lambda _: None, stride=1):
    """After each interruption, the optimizer goes on exactly as a copy of it does, which remembers nothing."""
    for at in itertools.count(0, stride):
        optimizer = make()
        params = params_of(optimizer)
        for kinds in history:
            step(optimizer, gradients(params, kinds))
        change(optimizer)
        grads = gradients(params, interrupted)
        if not was_interrupted(lambda optimizer=optimizer, grads=grads: step(optimizer, grads), at):
            break
        assert torch.is_grad_enabled()
        del grads
        optimizer.zero_grad()
        twin = copy.deepcopy(optimizer)
        for kinds in later:
            step(twin, step(optimizer, gradients(params, kinds)))
        assert_identical(snapshot(optimizer), snapshot(twin))
    assert at > 10


@every_case
def test_when_other_parameters_have_gradients(case):
    stride = 1 if case.name == "SGD" else 7
    sweep(lambda: case.make(make_params([(2, 3)] * 3)), ["ddd", "dd-"], "-dd", ["dd-", "ddd"], stride=stride)


def move(optimizer):
    param = params_of(optimizer)[1]
    param.data = param.data.t().contiguous().t()


PATHS = {
    "the first step": ({}, [], "dd", None),
    "the same step again": ({"max_grad_norm": 1.0}, ["dd"], "dd", None),
    "a new rate": ({}, ["dd"], "dd", lambda each: each.param_groups[0].update(lr=0.5)),
    "another kernel": ({}, ["dd"], "dd", lambda each: each.param_groups[0].update(weight_decay=0, state_dtype="int8")),
    "a moved parameter": ({}, ["dd"], "dt", move),
    "sparse and idle": ({"ema_decay": 0.5, "max_grad_norm": 1.0}, ["dd"], "s-", None),
}


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("backend", ["cpu", "eager"])
def test_every_path(path, backend, use_backend):
    options, history, interrupted, change = PATHS[path]
    use_backend(backend)

    def make():
        return BY_NAME["AdamW"].make(make_params([(2, 32)] * 2), **options)

    stride = (1 if backend == "cpu" else 13) * (9 if path == "another kernel" else 1)  # conversions make many calls
    sweep(make, history, interrupted, ["dd", "-s"], change or (lambda _: None), stride)


def test_clipping_and_functional_forms():
    params = make_params([(4,)] * 3)
    settings = dict(weight_decay=0, momentum=0, lr=1.0, dampening=0, nesterov=False, maximize=False)

    def work(kinds):
        for param, kind in zip(params, kinds, strict=True):
            param.data.zero_()
            param.grad = torch.ones(4) if kind == "d" else None
        stepfuse.clip_grad_norm_(params, 8**0.5 / 2)
        stepfuse.functional.sgd(params, [param.grad for param in params], [], **settings)

    for at in itertools.count():
        work("dd-")
        if not was_interrupted(lambda: work("-dd"), at):
            break
        work("dd-")
        torch.testing.assert_close([param.sum().item() for param in params], [-2.0, -2.0, 0.0], atol=1e-5, rtol=0)
    assert at > 10


def swap(optimizer):
    with optimizer.ema_weights():
        pass


@pytest.mark.parametrize("action", [swap, lambda each: each.load_state_dict(each.state_dict())], ids=["swap", "load"])
def test_other_methods_lose_nothing(action):
    optimizer = stepfuse.SGD(make_params([(2,)] * 2), lr=1.0, momentum=0.5, ema_decay=0.5)
    step(optimizer)
    before = snapshot(optimizer)
    for at in itertools.count():
        interrupted = was_interrupted(lambda: action(optimizer), at)
        torch.set_grad_enabled(True)  # torch's own contexts can be cut short
        optimizer.state_dict()
        assert_identical(snapshot(optimizer), before)
        if not interrupted:
            break
    assert at > 5


def test_ctrl_c_does_not_reach_the_compiler(tmp_path):
    code = f"""
        import os, numba, torch, stepfuse, harness
        from numba.core import event

        class Interrupter(event.Listener):
            sent = False
            def on_start(self, _):
                if not self.sent:
                    self.sent = True
                    os.kill(os.getpid(), {signal.SIGINT.value})
            def on_end(self, _): pass

        event.register("numba:run_pass", Interrupter())
        optimizer = stepfuse.SGD([param := torch.nn.Parameter(torch.zeros(3))], lr=1.0)
        try:
            harness.step(optimizer, [torch.ones(3)])
        except KeyboardInterrupt:
            print("interrupted", len(os.listdir({str(tmp_path)!r})) > 0)
        harness.step(optimizer, [torch.ones(3)])
        print(param.tolist())
    """
    assert run_python(code, STEPFUSE_CACHE_DIR=str(tmp_path)) == "interrupted True\n[-1.0, -1.0, -1.0]\n"
