"""What code that was written for torch.optim relies on."""

import pytest
import torch
from torch.optim import lr_scheduler, swa_utils
from torch.optim.optimizer import register_optimizer_step_pre_hook

import stepfuse
from stepfuse.backends.cpu import native

from catalogue import every_case, only
from harness import SHAPES, Twins, assert_identical, clones, make_params, params_of, refused, snapshot, step, step_all

SCHEDULERS = {
    "LambdaLR": lambda o: lr_scheduler.LambdaLR(o, lambda t: t / 4),
    "MultiplicativeLR": lambda o: lr_scheduler.MultiplicativeLR(o, lambda t: 0.9),
    "StepLR": lambda o: lr_scheduler.StepLR(o, 2),
    "MultiStepLR": lambda o: lr_scheduler.MultiStepLR(o, [1, 4]),
    "ConstantLR": lambda o: lr_scheduler.ConstantLR(o, total_iters=3),
    "LinearLR": lr_scheduler.LinearLR,
    "ExponentialLR": lambda o: lr_scheduler.ExponentialLR(o, 0.8),
    "PolynomialLR": lr_scheduler.PolynomialLR,
    "CosineAnnealingLR": lambda o: lr_scheduler.CosineAnnealingLR(o, 4),
    "CosineAnnealingWarmRestarts": lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 3),
    "CyclicLR": lambda o: lr_scheduler.CyclicLR(o, 1e-3, 0.1, 2),
    "OneCycleLR": lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=10),
    "ReduceLROnPlateau": lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=1),
    "SequentialLR": lambda o: lr_scheduler.SequentialLR(o, [lr_scheduler.LinearLR(o), lr_scheduler.StepLR(o, 1)], [3]),
    "ChainedScheduler": lambda o: lr_scheduler.ChainedScheduler([lr_scheduler.LinearLR(o), lr_scheduler.StepLR(o, 2)]),
    "SWALR": lambda o: swa_utils.SWALR(o, 0.05, anneal_epochs=3),
}


def test_no_scheduler_is_missing_here():
    assert set(lr_scheduler.__all__) - {"LRScheduler"} <= SCHEDULERS.keys()


@only("NAdam", "AdamW", "SGD", "LARS")
@pytest.mark.parametrize("name", SCHEDULERS)
@pytest.mark.filterwarnings("error")
def test_schedulers_give_torchs_result_and_compile_nothing(case, name):
    twins = Twins(case, make_params())
    schedulers = [SCHEDULERS[name](optimizer) for optimizer in (twins.ours, twins.oracle)]
    twins.ours.preinitialize()
    compiled = native._loaded.cache_info().misses
    for _ in range(8):
        twins.step()
        for scheduler in schedulers:
            scheduler.step(*[1.0] * (name == "ReduceLROnPlateau"))
    twins.check()
    assert native._loaded.cache_info().misses == compiled


@every_case
def test_preinitialize_changes_no_result_and_leaves_nothing_to_allocate(case, device):
    params = make_params(case.shapes(SHAPES), device=device)
    frozen = torch.zeros(2, 2, device=device)
    early, late = case.make([*params, frozen]), case.make(clones(params))
    early.preinitialize()
    assert frozen not in early.state or case.name == "Adagrad"
    tensors = [list(early.state[param].values()) for param in params]
    for optimizer in (early, late):
        optimizer.param_groups[0]["lr"] *= 0.5  # as a scheduler does
    for _ in range(2):
        step(early, [*step(late), None])
        early.preinitialize()
    assert_identical(params, params_of(late))
    assert [list(map(id, early.state[param].values())) for param in params] == [list(map(id, each)) for each in tensors]


@every_case
def test_closures_and_hooks(case):
    (param,) = make_params([(3, 3)])
    optimizer, calls = case.make([param]), []

    def closure():
        loss = param.square().sum()
        loss.backward()
        calls.append("closure")
        return loss

    step(optimizer)  # ADOPT's first moves nothing
    before = param.square().sum().item()
    optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    optimizer.register_step_post_hook(lambda *_: calls.append("after"))
    with torch.no_grad():
        assert optimizer.step(closure) == before
    assert calls == ["before", "closure", "after"]
    assert param.square().sum() != before


def test_hooks_run_once_in_a_subclass():
    class Wrapped(stepfuse.Adam):
        def step(self, closure=None):
            return super().step(closure)

    optimizer, calls = Wrapped(make_params()), []
    optimizer.register_step_post_hook(lambda *_: calls.append("own"))
    with register_optimizer_step_pre_hook(lambda *_: calls.append("global")):
        step(optimizer)
    assert calls == ["global", "own"]


@only("Adam", "SGD")
def test_groups_and_settings_may_change_between_steps(case):
    twins = Twins(case, make_params(SHAPES[:2]), {"lr": 0.1})
    twins.step()
    extra = make_params([(5,)])
    twins.params += extra
    twins.wide_params.append(torch.nn.Parameter(extra[0].detach().double()))
    changes = {
        "weight_decay": 0.2,
        "maximize": True,
        **({"momentum": 0.9} if case.name == "SGD" else {"betas": [0.5, 0.6]}),
    }
    for optimizer, new in ((twins.ours, extra), (twins.oracle, twins.wide_params[2:])):
        optimizer.add_param_group({"params": new, "lr": 0.3})
    for key, value in changes.items():
        for optimizer in (twins.ours, twins.oracle):
            optimizer.param_groups[0][key] = value
        twins.step()
    changes.get("betas", [0])[0] = 0.1  # in place
    twins.step()
    twins.ours.state.clear()
    twins.oracle.state.clear()
    twins.step(steps=2)
    twins.check()


@pytest.mark.parametrize("value", ["1e-3", None, torch.ones(2)])
def test_a_setting_that_is_no_number_is_refused(value):
    optimizer = stepfuse.Adam(make_params())
    step(optimizer)
    optimizer.param_groups[0]["lr"] = value
    for _ in range(2):
        with refused(optimizer, TypeError, "lr"):
            step(optimizer)


def test_a_refused_group_is_not_added():
    optimizer = stepfuse.Adam(make_params(), max_grad_norm=1.0)
    for bad in ({"max_grad_norm": 2.0}, {"ema_decay": -1}):
        with pytest.raises(ValueError, match=next(iter(bad))):
            optimizer.add_param_group({"params": make_params(), **bad})
    assert len(optimizer.param_groups) == 1


@every_case
def test_torchs_speed_flags_are_accepted(case):
    params = make_params([(3, 4)])
    optimizers = [
        case.make(clones(params), **flags) for flags in ({}, {"foreach": True}, {"fused": True}, {"capturable": True})
    ]
    step_all(*optimizers)
    for optimizer in optimizers[1:]:
        assert_identical(snapshot(optimizer), snapshot(optimizers[0]))


def test_a_step_under_inference_mode_leaves_usable_state():
    params = make_params()
    inside, outside = stepfuse.Adam(params), stepfuse.Adam(clones(params))
    with torch.inference_mode():
        grads = step(inside)
    step(outside, [grad.clone() for grad in grads])
    step_all(inside, outside)
    assert_identical(snapshot(inside), snapshot(outside))
    assert not inside.state[params[0]]["exp_avg"].is_inference()


def test_a_compiled_training_step_runs_our_kernels():
    models = [torch.nn.Linear(4, 3) for _ in range(2)]
    models[1].load_state_dict(models[0].state_dict())
    optimizers = [stepfuse.NAdam(model.parameters()) for model in models]

    def train(model, optimizer, batch):
        optimizer.zero_grad()
        model(batch).square().sum().backward()
        stepfuse.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    compiled = torch.compile(train, backend="aot_eager")
    for batch in torch.randn(3, 5, 4):
        train(models[0], optimizers[0], batch)
        compiled(models[1], optimizers[1], batch)
    torch.testing.assert_close(snapshot(optimizers[1]), snapshot(optimizers[0]))


def test_explain_describes_batches_without_allocating():
    model = torch.nn.Linear(64, 10)
    optimizer = stepfuse.AdamW(model.named_parameters())
    text = optimizer.explain(code=True)
    for part in (
        "2 tensors, 650 elements",
        "parameter 'weight'",
        "cpu, fused",
        "5,208 bytes",
        "bytes per parameter: 16.01",
        "def kernel",
    ):
        assert part in text
    assert not optimizer.state
