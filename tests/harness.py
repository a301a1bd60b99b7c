"""Running an optimizer beside its oracle, and comparing them."""

import copy
import io
import os
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from stepfuse.selection import select_where
from stepfuse.update.gradient import scaler_inputs

SHAPES = [(5, 67), (7,), (3, 4, 2, 5)]
ROOT = Path(__file__).parent.parent
# Relative to the largest value of a tensor: a few dozen roundings of each format.
TOLERANCE = {torch.float32: 5e-6, torch.float64: 1e-11, torch.complex64: 5e-6, torch.complex128: 1e-11}


@contextmanager
def default_float64():
    """torch's counts and scalar state follow the default dtype."""
    previous = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)


def make_params(shapes=SHAPES, dtype=torch.float32, device="cpu"):
    return [torch.nn.Parameter(torch.randn(shape, dtype=dtype).to(device)) for shape in shapes]


def clones(params):
    return [torch.nn.Parameter(param.detach().clone()) for param in params]


def random_grads(params):
    return [torch.randn(param.shape, dtype=param.dtype).to(param.device) for param in params]


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def step(optimizer, grads=None):
    params = params_of(optimizer)
    grads = random_grads(params) if grads is None else grads
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
    optimizer.step()
    return grads


def step_all(*optimizers, steps=1):
    for _ in range(steps):
        grads = random_grads(params_of(optimizers[0]))
        for optimizer in optimizers:
            step(optimizer, [grad.clone() for grad in grads])


def programs_of(optimizer):
    """What a step with the present gradients would run, with or without a gradient for each parameter."""
    runtime, selection = optimizer._runtime, select_where(optimizer, lambda _: True)
    inputs = tuple(scaler_inputs(1.0, 0.0)) if optimizer.defaults.get("fused") else ()
    surveys = runtime._survey(selection, inputs), runtime._survey(selection, inputs, gradient=lambda _: None)
    recipes = [recipe for survey in surveys for recipe in survey.recipes]
    return list(dict.fromkeys(each for recipe in recipes for each in recipe.update.programs.values()))


def sparse_rows(param, ids):
    ids = torch.as_tensor(ids, dtype=torch.int64)
    values = torch.randn(len(ids), *param.shape[1:], dtype=param.dtype)
    return torch.sparse_coo_tensor(ids[None], values, param.shape, check_invariants=False).to(param.device)


def wide(tensor):
    tensor = torch.as_tensor(tensor, dtype=None if isinstance(tensor, torch.Tensor) else torch.float64).detach().cpu()
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64, copy=True)


def assert_near(actual, expected, tolerance):
    actual, expected = (
        torch.view_as_real(each) if each.is_complex() else each for each in (wide(actual), wide(expected))
    )
    scale = expected.abs().max().item() if expected.numel() else 0
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * scale)


class Twins:
    """An optimizer and its float64 oracle, fed the same gradients."""

    def __init__(self, case, params, settings=None, **options):
        settings = case.settings if settings is None else settings
        self.case, self.params = case, params
        self.ours = case.cls(params, **settings, **options)
        self.wide_params = [torch.nn.Parameter(wide(param).contiguous()) for param in params]
        if case.name == "Adafactor" and params[0].dtype is not torch.float64:
            settings = {"eps": (torch.finfo(torch.float32).eps, 1e-3), **settings}
        with default_float64():
            self.oracle = case.oracle(self.wide_params, **settings)

    def step(self, grads=None, steps=1):
        for _ in range(steps):
            self.step_oracle(step(self.ours, grads))

    def step_oracle(self, grads):
        with default_float64():
            step(self.oracle, [None if grad is None else wide(grad.to_dense()) for grad in grads])

    def check(self, tolerance=None):
        for param, wide_param in zip(self.params, self.wide_params, strict=True):
            bound = tolerance or TOLERANCE[param.dtype]
            assert_near(param, wide_param, bound)
            for key, expected in self.oracle.state.get(wide_param, {}).items():
                assert_near(self.ours.state[param][key], expected, bound)


def snapshot(optimizer):
    return copy.deepcopy(([param.detach() for param in params_of(optimizer)], optimizer.state_dict()["state"]))


def assert_identical(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True)


@contextmanager
def refused(optimizer, error, match):
    """The block raises, and leaves weights, state and counts as they were."""
    before = snapshot(optimizer)
    with pytest.raises(error, match=match):
        yield
    assert_identical(snapshot(optimizer), before)


def through_file(state_dict):
    buffer = io.BytesIO()
    torch.save(state_dict, buffer)
    buffer.seek(0)
    return torch.load(buffer, weights_only=True)


def start_python(code, *args, **env):
    environment = os.environ | {"PYTHONPATH": f"{ROOT / 'src'}{os.pathsep}{ROOT / 'tests'}"} | env
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, args)]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def finish(process, timeout=600):
    try:
        output, errors = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == 0, errors[-4000:]
    return output


def run_python(code, *args, **env):
    return finish(start_python(code, *args, **env))
