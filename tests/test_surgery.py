"""Programs that reach into an optimizer's state, or place its tensors themselves."""

import copy

import pytest
import torch
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import stepfuse

from catalogue import CASES, every_case, only
from harness import (
    Twins,
    assert_identical,
    assert_near,
    clones,
    default_float64,
    make_params,
    params_of,
    random_grads,
    refused,
    snapshot,
    sparse_rows,
    step,
    step_all,
    through_file,
    wide,
)

momentum_cases = only("SGD", "LARS")


@momentum_cases
@pytest.mark.parametrize(
    "reset", [lambda state: state.update(momentum_buffer=None), lambda state: state.pop("momentum_buffer")]
)
def test_a_buffer_that_is_taken_away_starts_undampened(case, reset, device):
    twins = Twins(case, make_params(device=device))
    twins.step(steps=2)
    reset(twins.ours.state[twins.params[0]])
    twins.oracle.state[twins.wide_params[0]].pop("momentum_buffer")
    twins.step(steps=2)
    twins.check()


@momentum_cases
@pytest.mark.parametrize("steps_before", [0, 1])
@pytest.mark.parametrize("first", [0, 0.5])
@pytest.mark.parametrize("through_a_checkpoint", [False, True])
def test_dampening_may_change_at_any_time(case, steps_before, first, through_a_checkpoint):
    twins = Twins(case, make_params(), case.settings | {"dampening": first})
    twins.ours.preinitialize()
    for dampening, steps in ((0, steps_before), (0.5, 2)):
        if through_a_checkpoint:
            twins.ours.load_state_dict(through_file(twins.ours.state_dict()))
        twins.ours.param_groups[0]["dampening"] = twins.oracle.param_groups[0]["dampening"] = dampening
        twins.step(steps=steps)
    twins.check()


@every_case
def test_a_missing_entry_is_refused_or_does_no_harm(case):
    (param,) = make_params([(3, 4)])
    optimizer = case.make([param])
    step(optimizer)
    state = optimizer.state[param]
    for key in [key for key in state if key in case.cls.rule.state and not case.cls.rule.state[key].optional]:
        twin, value = copy.deepcopy(optimizer), state.pop(key)
        if not state:  # it was all of the state
            twin = case.make(clones([param]))
        try:
            grads = step(optimizer)
        except ValueError as error:
            assert f"parameter 0 of group 0: its state has no {key!r}" in str(error)
            state[key] = value
        else:
            step(twin, grads)
            assert_identical(params_of(twin), [param])


@every_case
def test_the_average_starts_from_weights_that_are_loaded_after_a_dummy_step(case, device):
    model = torch.nn.Linear(4, 3, bias=False, device=device)
    optimizer = case.make(model.parameters(), ema_decay=0.75)
    get_optimizer_state_dict(model, optimizer)
    model.weight.data.normal_()
    loaded = wide(model.weight)
    assert_identical(optimizer.ema_state_dict(model), model.state_dict())
    step(optimizer)
    assert_near(optimizer.state[model.weight]["ema"], loaded.lerp(wide(model.weight), 0.25), 1e-6)


@pytest.mark.parametrize("kinds", ["dddd", "sdns"])
def test_the_average_warms_up(kinds, device):
    (param,) = make_params([(4, 3)], device=device)
    optimizer, average = stepfuse.SGD([param], lr=0.5, ema_decay=0.33, ema_warmup=True), wide(param)
    for t, kind in enumerate(kinds, 1):
        step(optimizer, [{"d": torch.randn_like(param), "s": sparse_rows(param, [1]), "n": None}[kind]])
        average = average.lerp(wide(param), 1 - min(0.33, (1 + t) / (10 + t)))
    assert_near(optimizer.state[param]["ema"], average, 1e-6)


def resize(optimizer, change, keys):
    """As Gaussian splatting does: a new Parameter takes over the old one's state."""
    (old,) = optimizer.param_groups[0]["params"]
    state, new = optimizer.state.pop(old), torch.nn.Parameter(change(old.detach()))
    for key in keys or [key for key, value in state.items() if value.shape[:1] == old.shape[:1]]:
        state[key] = change(state[key])
    optimizer.param_groups[0]["params"], optimizer.state[new] = [new], state
    return new


RESIZES = {
    "prune": lambda tensor: tensor[torch.tensor([True, False, True, True])],
    "slice": lambda tensor: tensor[1:],
    "grow": lambda tensor: torch.cat([tensor, torch.zeros_like(tensor[:2])]),
    "grow with floats": lambda tensor: torch.cat([tensor, torch.zeros(2, *tensor.shape[1:], dtype=torch.bfloat16)]),
}


@pytest.mark.parametrize("change", RESIZES)
@pytest.mark.parametrize("keys", [("exp_avg", "exp_avg_sq"), None], ids=["by key", "in a loop"])
@pytest.mark.parametrize("options", [{}, {"ema_decay": 0.5}, {"state_dtype": "int8"}], ids=str)
@pytest.mark.filterwarnings("ignore:state 'ema' has shape")
def test_a_table_may_be_pruned_and_grown(change, keys, options):
    (param,) = make_params([(4, 32)], torch.bfloat16)
    ours, theirs = (
        stepfuse.Adam([param], lr=0.1, **options),
        torch.optim.Adam([torch.nn.Parameter(wide(param))], lr=0.1),
    )
    for turn in range(4):
        if turn == 2:
            param, exact = (resize(each, RESIZES[change], keys) for each in (ours, theirs))
        step(theirs, [wide(step(ours)[0])])
    assert_near(param, exact, 2**-6)  # two roundings to bfloat16
    if "ema_decay" in options:
        assert (ours.state[param]["ema"] - wide(param)).abs().max() < 0.25  # it lags by less than two steps


RESETS = {
    "None": lambda optimizer, state: state.update(momentum_buffer=None),
    "pop": lambda optimizer, state: state.pop("momentum_buffer", None),
    "get": lambda optimizer, state: state.get("momentum_buffer").zero_(),
    "a load": lambda optimizer, state: (
        state["momentum_buffer"].zero_(),
        optimizer.load_state_dict(optimizer.state_dict()),
    ),
}


@pytest.mark.parametrize("reset", RESETS)
def test_an_8_bit_buffer_can_be_reset(reset):
    optimizer = stepfuse.SGD(params := make_params([(4, 32)]), lr=1.0, momentum=0.9, state_dtype="int8")
    step_all(optimizer, steps=2)
    RESETS[reset](optimizer, optimizer.state[params[0]])
    before = params[0].detach().clone()
    (grad,) = step(optimizer)
    assert_identical(params[0].detach(), before - grad)


def test_reading_8_bit_state_changes_nothing():
    params = make_params([(4, 32)])
    read, unread = (stepfuse.Adam(each, state_dtype="int8") for each in (params, clones(params)))
    for _ in range(3):
        step_all(read, unread)
        assert read.state[params[0]]["exp_avg_sq"].gt(0).all()
        assert_identical(snapshot(read), snapshot(unread))


@only("Rprop", "ASGD", "SGD")
def test_state_that_is_set_beside_a_count_of_zero_holds(case):
    twins = Twins(case, make_params([(3, 4)]))
    twins.step()
    for optimizer in (twins.ours, twins.oracle):
        for key, value in next(iter(optimizer.state.values())).items():
            value.fill_(0.25 if key in ("step_size", "eta") else key == "mu")
    twins.step(steps=2)
    twins.check()


def test_a_restarted_average_is_announced():
    optimizer = stepfuse.Adam(make_params([(4, 3)]), ema_decay=0.5)
    step(optimizer)
    resize(optimizer, RESIZES["prune"], ("exp_avg", "exp_avg_sq"))
    with pytest.warns(UserWarning, match="state 'ema' has shape .* starts again"):
        step(optimizer)


@every_case
@pytest.mark.parametrize("options", [{"ema_decay": 0.5}, {"state_dtype": "int8"}], ids=str)
def test_zeroing_the_state_in_a_loop(case, options):
    """As ReLoRA does at each merge."""
    if case.name == "Adafactor" and "state_dtype" in options:
        options = {"state_dtype": "bfloat16"}
    (param,) = make_params([(4, 32)], torch.bfloat16)
    optimizer = case.make([param], **options)
    step_all(optimizer, steps=2)
    for value in optimizer.state[param].values():
        if value.dim():
            value.zero_()
    before = wide(param)
    step(optimizer)
    assert param.isfinite().all()
    if "ema_decay" in options:
        assert_near(optimizer.state[param]["ema"], (before + wide(param)) / 2, 2**-8)


def test_8_bit_state_can_be_reset_by_torchs_keys():
    params = make_params([(4, 32)])
    optimizer, fresh = (stepfuse.Adam(each, state_dtype="int8") for each in (params, clones(params)))
    step(optimizer)
    for key in ("step", "exp_avg", "exp_avg_sq"):
        optimizer.state[params[0]][key].zero_()
    params[0].data.copy_(params_of(fresh)[0])
    step_all(optimizer, fresh)
    assert_identical(snapshot(optimizer), snapshot(fresh))


@every_case
@pytest.mark.parametrize("place", ["shared memory", "flat buffer", "strided"])
def test_state_that_the_user_placed_is_written_through(case, place, device):
    params = make_params([(3, 4), (4, 2)], device=device)
    placed, plain = case.make(params), case.make(clones(params))
    step_all(placed, plain)
    buffer, used, tensors = torch.zeros(500, device=device), 0, []
    for state in placed.state.values():
        for key, value in state.items():
            if place == "shared memory":
                state[key] = value.float().reshape(value.shape or (1,)).clone().share_memory_()
            else:
                stride = 1 + (place == "strided")
                state[key] = (
                    buffer[used : (used := used + stride * value.numel()) : stride].view(value.shape).copy_(value)
                )
            tensors.append(state[key])
    step_all(placed, plain, steps=2)
    assert list(map(id, tensors)) == [id(value) for state in placed.state.values() for value in state.values()]
    expected = [value for state in plain.state.values() for value in state.values()]
    for ours, theirs in zip([*tensors, *params], [*expected, *params_of(plain)], strict=True):
        assert_near(ours.reshape(theirs.shape), theirs, 1e-6)


def test_state_of_the_users_own_follows_the_parameter_on_load():
    source = stepfuse.Adam(make_params([(3,)]))
    step(source)
    source.state[params_of(source)[0]] |= {
        "mask": [torch.ones(3)],
        "hits": torch.ones(3, dtype=torch.int64),
        "tag": "a",
    }
    target = stepfuse.Adam(params := make_params([(3,)], torch.float64, "meta"))
    target.load_state_dict(source.state_dict())
    state = target.state[params[0]]
    assert [(each.device.type, each.dtype) for each in (state["mask"][0], state["hits"])] == [
        ("meta", torch.float64),
        ("meta", torch.int64),
    ]
    assert state["tag"] == "a"


TIES = {
    "the same": lambda data: data,
    "a part": lambda data: data[1:],
    "transposed": lambda data: data.t(),
    "columns": lambda data: data[:, 1:3],
}


@pytest.mark.parametrize(
    ("case", "tie"),
    [
        pytest.param(case, tie, id=f"{case.name}-{tie}")
        for case in CASES
        for tie in (TIES if case.name in ("AdamW", "LARS", "Muon") else ["the same"])
    ],
)
def test_parameters_on_one_memory_are_stepped_one_after_the_other(case, tie, device):
    with default_float64():
        memory = torch.randn(4, 4, device=device)
        copy = memory.cpu().clone()
        ours, theirs = ([torch.nn.Parameter(view) for view in (each, TIES[tie](each))] for each in (memory, copy))
        optimizer, oracle = case.make(ours), case.oracle(theirs, **case.settings)
        if case.name == "Prodigy":  # or the second would take its p0 after the first has moved
            step(oracle, [wide(grad) for grad in step(optimizer, [torch.zeros_like(param) for param in ours])])
        for _ in range(3):
            step(oracle, [wide(grad) for grad in step(optimizer)])
    assert_near(memory, copy, 1e-11)


@pytest.mark.parametrize("tie", TIES)
def test_tied_parameters_have_one_average(tie, device):
    memory = torch.randn(4, 4, device=device)
    params = [torch.nn.Parameter(view) for view in (memory, TIES[tie](memory))]
    optimizer, average = stepfuse.SGD(params, lr=1.0, ema_decay=0.75), wide(memory)
    for present in ((True, True), (False, True), (True, True)):
        step(
            optimizer, [torch.randn_like(param) if flag else None for param, flag in zip(params, present, strict=True)]
        )
        average = average.lerp(wide(memory), 0.25)
    assert_near(optimizer.state[params[0]]["ema"], average, 1e-6)
    assert_near(optimizer.state[params[1]]["ema"], TIES[tie](average), 1e-6)


def test_one_count_for_all_parameters_advances_for_each():
    params = make_params(dtype=torch.float64)
    optimizers = stepfuse.Adam(params), torch.optim.Adam(clones(params), foreach=False)
    step_all(*optimizers)
    for optimizer in optimizers:
        count = torch.ones(())
        for state in optimizer.state.values():
            state["step"] = count
    step_all(*optimizers, steps=2)
    torch.testing.assert_close(*map(snapshot, optimizers))


@every_case
def test_memory_that_no_order_can_make_right_is_refused(case):
    (param,) = make_params([(4, 4)])
    with pytest.raises(ValueError, match="parameter 1 of group 0: it is listed twice"), pytest.warns(UserWarning):
        case.make([param, param])
    optimizer = case.make([param])
    step(optimizer)
    optimizer.param_groups[0]["params"].append(param)
    with refused(optimizer, ValueError, "parameter 1 of group 0: it is listed twice"):
        optimizer.step()
    optimizer.param_groups[0]["params"].pop()
    state = optimizer.state[param]
    key = next(key for key, value in state.items() if value.dim())
    state[key] = param.data[: len(state[key]), : state[key].shape[1]]
    with refused(optimizer, ValueError, f"state {key!r} shares memory with the parameter"):
        optimizer.step()
    for overlapping in (torch.randn(4).expand(4, 4), torch.randn(7).unfold(0, 4, 1)):
        with pytest.raises(ValueError, match="share one memory location"):
            step(case.make([torch.nn.Parameter(overlapping)]))


def test_adagrad_may_be_made_differentiable_on_leaves():
    (leaf,) = make_params([(3,)])
    optimizer = stepfuse.Adagrad([leaf], differentiable=True)
    with refused(optimizer, ValueError, "cannot write to a leaf"):
        step(optimizer, random_grads([leaf]))
