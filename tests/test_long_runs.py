"""What shows only after many steps: counts that float32 cannot hold, and state that decays to nothing."""

import pytest
import torch

import stepfuse

from catalogue import CASES, every_case, over
from harness import Twins, assert_near, clones, make_params, snapshot, step, step_all, through_file, wide

LIMIT = 2**24
COUNTS = ("step", "rounding_step")


def set_counts(optimizer, value):
    counts = [state[key] for state in optimizer.state.values() for key in COUNTS if key in state]
    for count in counts:
        count.fill_(value)
    return len(counts)


@every_case
def test_counts_go_on(case, device):
    (param,) = make_params([(4, 8)], torch.bfloat16, device)
    optimizer = case.make([param], master_bits=16)
    step(optimizer)
    assert set_counts(optimizer, LIMIT - 1)
    step_all(optimizer, steps=4)
    resumed = case.make(clones([param]), master_bits=16)
    resumed.load_state_dict(through_file(optimizer.state_dict()))
    step_all(optimizer, resumed, steps=2)
    for each in (optimizer, resumed):
        assert {float(value) for key, value in snapshot(each)[1][0].items() if key in COUNTS} == {LIMIT + 5}
    assert torch.equal(snapshot(resumed)[0][0], param)


@pytest.mark.parametrize("functional", [False, True])
def test_the_random_bits_go_on(functional):
    (param,) = make_params([(2000,)], torch.bfloat16)
    optimizer = stepfuse.Adam([param])
    step(optimizer, [torch.ones_like(param)])
    set_counts(optimizer, LIMIT)
    state, zeros = optimizer.state[param], [torch.zeros_like(param)]
    start = wide(state["exp_avg_sq"]).mean()
    lists = [state["exp_avg"]], [state["exp_avg_sq"]], [], [state["step"]]
    settings = dict(amsgrad=False, beta1=0.9, beta2=0.999, lr=1e-3, weight_decay=0, eps=1e-8, maximize=False)
    for _ in range(500):
        stepfuse.functional.adam([param], zeros, *lists, **settings) if functional else step(optimizer, zeros)
    assert (wide(state["exp_avg_sq"]).mean() / start).item() == pytest.approx(0.999**500, rel=0.01)
    assert wide(state["exp_avg_sq"]).max() < 0.9 * start


def fast_decay(case):
    defaults = case.make(make_params([(2, 2)])).defaults
    fast = {"rho": 0.75, "alpha": 0.75, "momentum": 0.75, "weight_decay": 0}
    fast["betas"] = (0.6, *[0.75] * (len(defaults.get("betas", ())) - 1))
    return {key: value for key, value in fast.items() if key in defaults}


@over([case for case in CASES if case.name in ("Adam", "AdamW", "NAdam", "RAdam", "Adamax", "RMSprop", "Lion")])
@pytest.mark.parametrize("backend", ["cpu", "eager"])
def test_state_that_decays_to_nothing_gives_the_oracles_weights(case, backend, use_backend):
    """Without an epsilon, or through a sign, the smallest state still decides the step."""
    params = make_params([(3, 5)], device=use_backend(backend))
    settings = fast_decay(case) | ({} if case.name == "Lion" else {"eps": 0})
    twins = Twins(case, params, settings)
    twins.step([torch.full((3, 5), 0.01)], steps=3)
    twins.step([torch.zeros(3, 5)], steps=400)
    assert_near(params[0], twins.wide_params[0], 2e-5)  # the roundings of 400 steps


@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])
def test_a_narrow_second_moment_stays_above_zero(state_dtype):
    (param,) = make_params([(2, 32)])
    optimizer = stepfuse.Adam([param], betas=(0.5, 0.5), eps=0, state_dtype=state_dtype)
    step(optimizer)
    for _ in range(250):
        step(optimizer, [torch.zeros_like(param)])
    assert param.isfinite().all()


@over([case for case in CASES if any(getattr(kind, "flush", False) for kind in case.cls.rule.state.values())])
def test_state_is_flushed_where_that_changes_nothing(case):
    (param,) = make_params([(4, 5)])
    optimizer = case.make([param], **fast_decay(case))
    step(optimizer)
    flushed = [name for name, kind in case.cls.rule.state.items() if getattr(kind, "flush", False)]
    for _ in range(340):
        step(optimizer, [torch.zeros(4, 5)])
        values = torch.stack([value for key, value in optimizer.state[param].items() if key in flushed])
        assert not (values.ne(0) & values.abs().lt(2.0**-126)).any()
    assert torch.tensor(2.0**-130) * 0.5 > 0  # the process still has subnormals
