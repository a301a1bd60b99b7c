import pytest
import torch

import stepfuse

from catalogue import every_case
from harness import (
    assert_identical,
    assert_near,
    clones,
    make_params,
    params_of,
    snapshot,
    sparse_rows,
    step,
    step_all,
    through_file,
    wide,
)


@every_case
def test_the_average_is_the_dense_one_whatever_the_gradients(case, device):
    params = make_params([(6, 5), (4, 3)], device=device)
    optimizer = case.make(params, ema_decay=0.75)
    optimizer.preinitialize()
    for param in params:
        param.data.normal_()  # as when weights are loaded after the optimizer is made
    plain = case.make(clones(params))
    averages = [wide(param) for param in params]
    for kinds in ("sn", "sd", "ns", "dd", "nn", "ss"):
        make = {
            "s": lambda param: sparse_rows(param, torch.randint(4, (3,))),
            "d": torch.randn_like,
            "n": lambda _: None,
        }
        step(plain, step(optimizer, [make[kind](param) for kind, param in zip(kinds, params, strict=True)]))
        averages = [average.lerp(wide(param), 0.25) for average, param in zip(averages, params, strict=True)]
    for param, average in zip(params, averages, strict=True):
        assert_near(optimizer.state[param]["ema"], average, 1e-6)
    torch.testing.assert_close(params, params_of(plain))


def test_the_average_follows_the_master_weights(device):
    param = torch.nn.Parameter(torch.ones(8, dtype=torch.bfloat16, device=device))
    optimizer = stepfuse.SGD([param], lr=1e-4, ema_decay=0.5)
    step(optimizer, [torch.ones_like(param)])
    assert param.eq(1).all()
    assert_near(optimizer.state[param]["ema"], torch.full((8,), 1 - 0.5e-4), 1e-7)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_swapping_in_and_out_is_exact(dtype):
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3)).to(dtype)
    groups = [{"params": model[0].parameters(), "ema_decay": 0.5}, {"params": model[1].parameters()}]
    optimizer = stepfuse.Adam(groups, lr=0.1)
    optimizer.preinitialize()
    assert_identical(optimizer.ema_state_dict(model), model.state_dict())
    step_all(optimizer, steps=2)
    before, exported = snapshot(optimizer), optimizer.ema_state_dict(model)
    assert exported["0.weight"].dtype is torch.float32
    assert not torch.equal(exported["0.weight"].to(dtype), model[0].weight)
    with pytest.raises(KeyError), optimizer.ema_weights():
        assert_identical(
            dict(model.state_dict()),
            {name: value.to(model.state_dict()[name].dtype) for name, value in exported.items()},
        )
        for action in (optimizer.step, optimizer.state_dict, optimizer.ema_weights().__enter__):
            with pytest.raises(RuntimeError, match="inside ema_weights"):
                action()
        raise KeyError
    assert_identical(snapshot(optimizer), before)


def test_the_average_survives_checkpoints_and_starts_on_torchs():
    params = make_params()
    theirs = torch.optim.Adam(params)
    step(theirs)
    first = stepfuse.Adam(params, ema_decay=0.9)
    first.load_state_dict(theirs.state_dict())
    start = wide(params[0])
    step(first)
    assert_near(first.state[params[0]]["ema"], start.lerp(wide(params[0]), 0.1), 1e-6)

    second = stepfuse.Adam(clones(params))
    second.load_state_dict(through_file(first.state_dict()))
    grads = [None, *(torch.ones_like(param) for param in params[1:])]
    step(second, step(first, grads))
    assert_identical(snapshot(second), snapshot(first))


def test_the_average_goes_on_when_an_idle_parameter_is_brought_back():
    params = make_params([(4,), (4,)])
    optimizer = stepfuse.SGD(params, lr=1.0, ema_decay=0.5)
    step(optimizer)
    weights, average = params[1].data.clone(), wide(optimizer.state[params[1]]["ema"])
    params[1].untyped_storage().resize_(0)
    step(optimizer, [torch.ones(4), None])
    params[1].data = weights
    step(optimizer, [torch.ones(4), None])
    assert_near(optimizer.state[params[1]]["ema"], (average + weights) / 2, 1e-6)


def test_a_table_of_zeros_is_averaged_from_zero(device):
    param = torch.nn.Parameter(torch.zeros(4, 2, device=device))
    optimizer, average = stepfuse.SGD([param], lr=1.0, ema_decay=0.9), wide(param)
    for rows in ([0], [0, 2], [3]):
        step(optimizer, [sparse_rows(param, rows)])
        average = average.lerp(wide(param), 0.1)
    assert_near(optimizer.state[param]["ema"], average, 1e-6)


def test_asking_for_an_average_that_is_not_there():
    optimizer = stepfuse.Adam(make_params())
    with pytest.raises(RuntimeError, match="ema_decay"):
        optimizer.ema_state_dict(torch.nn.Linear(1, 1))
    step(optimizer := stepfuse.Adam(make_params(), ema_decay=0.5))
    with pytest.raises(ValueError, match="none of this model's parameters"):
        optimizer.ema_state_dict(torch.nn.Linear(1, 1))
