"""Schedule-Free's train() and eval(), and its point z."""

import copy

import pytest
import torch
import torch.distributed.checkpoint.state_dict as dcp

import stepfuse

from catalogue import BY_NAME, only
from harness import (
    assert_identical,
    assert_near,
    clones,
    make_params,
    params_of,
    refused,
    snapshot,
    step,
    step_all,
    through_file,
    wide,
)

ADAMW = BY_NAME["AdamWScheduleFree"]
FORMATS = [(torch.float32, {}), (torch.bfloat16, {}), (torch.float16, {"master_bits": 16}), (torch.complex64, {})]


def stepped(case=ADAMW, dtype=torch.float32, device="cpu", **options):
    optimizer = case.make(make_params([(5, 7), (3,)], dtype, device), **options)
    step_all(optimizer, steps=3)
    return optimizer


@pytest.mark.parametrize(("dtype", "options"), FORMATS, ids=str)
def test_eval_gives_the_average_and_train_undoes_it_exactly(dtype, options, device):
    optimizer = stepped(ADAMW, dtype, device, lr=0.5, **options)
    before, param = snapshot(optimizer), params_of(optimizer)[0]
    average = (wide(param) - 0.1 * wide(optimizer.state[param]["z"])) / 0.9
    for _ in range(2):
        optimizer.eval()
        assert_near(param, average, 2 * torch.finfo(dtype).eps)
    assert not torch.equal(param, before[0][0])
    for _ in range(2):
        optimizer.train()
        assert_identical(snapshot(optimizer), before)


def test_any_layout_returns_exactly():
    tensors = [
        torch.randn(()),
        torch.randn(0, 3),
        torch.randn(4, 3).t(),
        torch.randn(4, 6)[:, ::2],
        torch.randn(4)[::4],
    ]
    optimizer = ADAMW.make([each for tensor in tensors for each in (tensor, tensor.double())])
    step_all(optimizer, steps=3)
    before = snapshot(optimizer)
    with torch.inference_mode():  # as in Lightning's validation
        optimizer.eval()
    optimizer.train()
    assert_identical(snapshot(optimizer), before)


def test_no_step_is_taken_in_eval_mode():
    optimizer = stepped()
    optimizer.eval()
    optimizer.add_param_group({"params": make_params([(2,)])})
    assert [group["train_mode"] for group in optimizer.param_groups] == [False, False]
    with refused(optimizer, RuntimeError, r"call the optimizer's train\(\)"):
        optimizer.step(lambda: pytest.fail("the closure ran"))
    optimizer.zero_grad()
    with optimizer.step_in_backward(), refused(optimizer, RuntimeError, "eval mode"):
        params_of(optimizer)[0].sum().backward()
    assert not hasattr(stepfuse.AdamW, "eval")  # trainers call it if it is there


CHANGES = {
    "pruned": lambda w: w * (w > 0),
    "permuted": lambda w: w.flip(0),
    "negated": lambda w: torch.cat([-w[:2], w[2:]]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_weights_that_change_in_eval_mode_are_not_overwritten(change):
    optimizer = stepped(dtype=torch.float64)
    (changed, untouched), before = params_of(optimizer), snapshot(optimizer)[0]
    optimizer.eval()
    changed.data.copy_(CHANGES[change](changed.data))
    expected = 0.9 * wide(changed) + 0.1 * wide(optimizer.state[changed]["z"])
    optimizer.train()
    assert_near(changed, expected, 1e-14)
    assert_identical(untouched.detach(), before[1])


@only("SGDScheduleFree", "AdamWScheduleFree", "RAdamScheduleFree")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_checkpoint_from_eval_mode_resumes_exactly(case, dtype):
    unbroken = stepped(case, dtype)
    paused = copy.deepcopy(unbroken)
    paused.eval()
    resumed, copied = case.make(clones(params_of(paused))), copy.deepcopy(paused)
    resumed.load_state_dict(through_file(paused.state_dict()))
    for optimizer in (resumed, copied):
        optimizer.train()
    step_all(unbroken, resumed, copied, steps=2)
    assert_identical([snapshot(resumed), snapshot(copied)], [snapshot(unbroken)] * 2)
    assert resumed.state_dict().keys() == {"state", "param_groups"}


def test_a_distributed_checkpoint_from_eval_mode_resumes():
    models = [torch.nn.Linear(4, 3) for _ in range(2)]
    first, second = (ADAMW.make(model.parameters()) for model in models)
    step_all(first, steps=3)
    first.eval()
    weights, state = dcp.get_state_dict(models[0], first)
    dcp.set_state_dict(models[1], second, model_state_dict=weights, optim_state_dict=state)
    for optimizer in (first, second):
        optimizer.train()
    step_all(first, second)
    torch.testing.assert_close(snapshot(second), snapshot(first))


@only("AdamWScheduleFree", "Prodigy")
def test_state_starts_from_the_weights_that_are_loaded_after_a_dummy_step(case, device):
    model = torch.nn.Linear(4, 3, device=device)
    optimizer = case.make(model.parameters())
    dcp.get_state_dict(model, optimizer)
    assert optimizer.state
    model.reset_parameters()
    loaded = model.weight.detach().clone()
    if case is ADAMW:
        optimizer.eval()
        assert_identical(model.weight.detach(), loaded)
        optimizer.train()
    step(optimizer)
    state = optimizer.state[model.weight]
    # The first step that counts has all of the average's weight, so it leaves the parameter at z.
    assert_near(*((state["z"], model.weight) if case is ADAMW else (state["p0"], loaded)), 1e-6)
    assert_near(model.weight, loaded, 0.2)


@only("SGDScheduleFree", "AdamWScheduleFree", "Prodigy")
def test_bfloat16_follows_the_float32_run(case):
    """The steps are far below bfloat16's spacing."""
    narrow = make_params([(64, 64)], torch.bfloat16)
    start, pull = narrow[0].detach().float(), torch.randn(64, 64)
    settings = {"d0": 1e-4, "growth_rate": 1.01} if case.name == "Prodigy" else {"lr": 1e-4}
    ours, exact = case.cls(narrow, **settings), case.cls([start.clone()], **settings)
    for _ in range(200):
        grad = (pull + torch.randn(64, 64)).bfloat16()
        step(ours, [grad])
        step(exact, [grad.float()])
    for optimizer in (ours, exact) if case.name != "Prodigy" else ():
        optimizer.eval()
    target = params_of(exact)[0]
    error, moved = narrow[0].detach().float() - target.bfloat16().float(), target - start
    # One weight in a hundred rounds the other way, by a spacing that is about as large as the movement.
    assert error.abs().mean() < 0.02 * moved.abs().mean()
