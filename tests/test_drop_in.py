"""What programs written for torch.optim see from outside: classes, names, groups and hooks."""

import copy
import importlib
import inspect
import itertools
import pickle

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.optim import ZeroRedundancyOptimizer

import stepfuse
from stepfuse.options import dtype_of

from catalogue import BY_NAME, CASES, every_case, halving, over, torch_cases
from harness import assert_identical, clones, make_params, run_python, snapshot, step, step_all, through_file

MATRIX = [(3, 40)]
narrowable_cases = over([case for case in CASES if case.name != "Adafactor"])


@torch_cases
def test_each_class_is_its_namesake_and_runs_our_step(case):
    optimizer = case.make(make_params(MATRIX))
    for other in filter(None, (each.namesake for each in CASES)):
        assert isinstance(optimizer, other) == issubclass(case.namesake, other)
    assert case.cls.step is stepfuse.Optimizer.step
    assert list(inspect.signature(optimizer.step).parameters) == ["closure"]
    assert inspect.getfullargspec(case.cls.__init__).args == inspect.getfullargspec(case.namesake.__init__).args


@every_case
def test_a_pickle_has_the_same_groups_and_goes_on(case):
    optimizer = case.make(make_params(MATRIX))
    step(optimizer)
    copied = pickle.loads(pickle.dumps(optimizer))
    assert copied.state_dict()["param_groups"] == optimizer.state_dict()["param_groups"]
    assert copied.defaults == optimizer.defaults
    step_all(optimizer, copied)
    assert_identical(snapshot(copied), snapshot(optimizer))


def test_a_mixin_after_our_class_is_initialised():
    class Counting(torch.optim.Optimizer):
        def __init__(self, params, defaults):
            super().__init__(params, defaults)
            self.count = 0

    class Both(stepfuse.AdamW, Counting):
        pass

    assert Both(make_params()).count == 0


def test_torchs_names_are_all_here():
    names = {}
    exec("from stepfuse import *", names)
    for name in torch.optim.__all__:
        assert names[name] is (
            getattr(torch.optim, name) if name not in {*BY_NAME, "Optimizer"} else vars(stepfuse)[name]
        )
    assert BY_NAME.keys() <= names.keys()
    for name in ("required", "ParamsT", "_use_grad_for_differentiable", "register_optimizer_step_pre_hook"):
        assert getattr(stepfuse.optimizer, name) is getattr(importlib.import_module("torch.optim.optimizer"), name)


@torch_cases
def test_torchs_module_of_an_algorithm_is_here(case):
    module = inspect.getmodule(case.namesake.__init__).__name__.removeprefix("torch.optim.")
    ours, function = importlib.import_module(f"stepfuse.{module}"), module.lstrip("_")
    assert getattr(ours, case.name) is case.cls
    assert getattr(ours, function) is getattr(stepfuse.functional, function)


def test_submodules_import_first_and_bring_no_framework():
    run_python("""
        from stepfuse.lr_scheduler import StepLR, _LRScheduler
        from stepfuse.swa_utils import AveragedModel
        from stepfuse.lbfgs import LBFGS
        from stepfuse.adam import Adam, _single_tensor_adam
        import stepfuse.lr_scheduler, sys, torch
        assert stepfuse.lr_scheduler is torch.optim.lr_scheduler and LBFGS is torch.optim.LBFGS
        assert not {"transformers", "accelerate", "lightning"} & sys.modules.keys()
    """)


def handwritten(base):
    class SignDescent(base):
        def __init__(self, params):
            # Names that mean something else to a rule's optimizer.
            self.rule, self.grad_norm, self._step = "sign", 0.0, 0
            super().__init__(params, {"lr": 0.1, "ema_decay": "mine", "state_dtype": torch.float16, "shape": abs})

        @torch.no_grad()
        def step(self, closure=None):
            for param in self.param_groups[0]["params"]:
                self.state[param]["history"] = [param.grad.double()]
                param -= self.param_groups[0]["lr"] * param.grad.sign()

    return SignDescent


def test_a_subclass_without_a_rule_is_an_ordinary_optimizer():
    def run(base):
        torch.manual_seed(0)
        optimizer, calls = handwritten(base)(make_params()), []
        optimizer.register_step_post_hook(lambda *_: calls.append("step"))
        step(optimizer)
        optimizer.add_param_group({"params": make_params([(2,)]), "max_grad_norm": -1})
        optimizer.load_state_dict(optimizer.state_dict())
        copied = copy.deepcopy(optimizer)
        step(copied)
        return snapshot(copied), (calls, copied.state_dict()["param_groups"], copied.defaults, set(vars(optimizer)))

    ours, theirs = run(stepfuse.Optimizer), run(torch.optim.Optimizer)
    assert_identical(ours[0], theirs[0])
    assert ours[1] == theirs[1]


def test_the_bare_base_class_can_be_built_and_not_stepped():
    with pytest.raises(NotImplementedError, match="needs a `step`, or a `rule`"):
        stepfuse.Optimizer(make_params(), {"lr": 0.1}).step()


@every_case
def test_a_subclass_sees_loads_and_may_use_any_attribute(case):
    class Migrating(case.cls):
        def __setstate__(self, state):
            super().__setstate__(state)
            self.grad_norm = self.skipped_steps = self._step = sorted(state)

    optimizer = Migrating(make_params(MATRIX), **case.settings)
    defaults = dict(optimizer.defaults)
    optimizer.load_state_dict(optimizer.state_dict())
    step(optimizer)
    assert optimizer.grad_norm == ["param_groups", "state"]
    assert optimizer.defaults == defaults


@every_case
def test_hooks_see_and_replace_the_arguments_as_given(case):
    optimizer, seen = case.make(make_params(MATRIX)), []
    optimizer.register_step_pre_hook(lambda _, args, kwargs: seen.append((args[1:], kwargs)))
    optimizer.step(closure=float)
    optimizer.step(float)
    optimizer.step(closure=None)
    assert seen == [((), {"closure": float}), ((float,), {}), ((), {"closure": None})]
    optimizer.register_step_pre_hook(lambda _, args, kwargs: (args, {"closure": lambda: 7}))
    assert optimizer.step(closure=float) == 7


@every_case
def test_construction_inside_torch_compile(case):
    def train(param):
        optimizer = case.make([param])
        param.square().sum().backward()
        optimizer.step()
        return optimizer

    torch.compiler.reset()
    params = make_params(MATRIX)
    plain = train(*clones(params))
    assert_identical(snapshot(torch.compile(train, backend="eager")(*params)), snapshot(plain))


@narrowable_cases
def test_dtype_names_work_like_dtypes(case):
    params = make_params(MATRIX)
    by_dtype, by_name = case.make(params, state_dtype=torch.int8), case.make(clones(params), state_dtype="int8")
    by_group = case.make([{"params": clones(params), "state_dtype": "int8"}])
    step_all(by_dtype, by_name, by_group)
    saved = through_file(by_dtype.state_dict())
    assert saved["param_groups"][0]["state_dtype"] == "int8"
    saved["param_groups"][0]["state_dtype"] = torch.int8  # as earlier releases wrote it
    loaded = case.make(clones(params))
    loaded.load_state_dict(saved)
    step_all(by_dtype, by_name, by_group, loaded)
    for other in (by_name, by_group, loaded):
        assert_identical(snapshot(other), snapshot(by_dtype))


def test_a_dtype_name_may_be_set_later():
    params = make_params(MATRIX)
    optimizers = stepfuse.Adam(params), stepfuse.Adam(clones(params))
    step_all(*optimizers)
    for optimizer, value in zip(optimizers, ("int8", torch.int8), strict=True):
        optimizer.param_groups[0]["state_dtype"] = value
    step_all(*optimizers)
    assert_identical(*map(snapshot, optimizers))


@pytest.mark.parametrize("value", ["float16", "int9", "nn", 8, ["int8"]])
def test_other_dtypes_are_refused(value):
    with pytest.raises(ValueError, match="state_dtype must be None, or one of float32, bfloat16, int8"):
        dtype_of(value)


@pytest.fixture(scope="module")
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


def settings_of(optimizer):
    """Some modes turn tuples into lists."""
    group = optimizer.param_groups[0] | {"params": None}
    return {key: tuple(value) if isinstance(value, list) else value for key, value in group.items()}


@every_case
def test_every_option_survives_every_mode_of_distributed_checkpoints(case, one_rank):
    options = dict(max_grad_norm=1.0, ema_decay=0.9, ema_warmup=True, master_bits=24)
    options |= {"state_dtype": torch.bfloat16 if case.name == "Adafactor" else torch.int8}
    options |= {"decay": halving} if case.name == "NAdam" else {}
    model = torch.nn.Linear(40, 3, bias=False).bfloat16()
    optimizer = case.make(model.parameters(), **options)
    step(optimizer)
    for full, offload, flat, broadcast in itertools.product((False, True), repeat=4):
        if (broadcast and not full) or (flat and full):
            continue  # these fail with torch's own optimizers too
        mode = StateDictOptions(full, offload, flatten_optimizer_state_dict=flat, broadcast_from_rank0=broadcast)
        other = copy.deepcopy(model)
        other.zero_grad()
        resumed = case.make(other.parameters(), **options | {"ema_decay": 0.5})
        saved = get_optimizer_state_dict(model, optimizer, options=mode)
        set_optimizer_state_dict(other, resumed, saved, options=mode)
        assert_identical(snapshot(resumed)[1], snapshot(optimizer)[1])
        assert settings_of(resumed) == settings_of(optimizer)


def test_the_process_group_stays_out_of_groups_and_copies(one_rank):
    optimizer = stepfuse.SGD(make_params(), process_group=one_rank, max_grad_norm=1.0, ema_decay=0.9)
    step(optimizer)
    assert "process_group" not in optimizer.defaults | through_file(optimizer.state_dict())["param_groups"][0]
    assert_identical(snapshot(pickle.loads(pickle.dumps(optimizer))), snapshot(optimizer))
    with pytest.raises(ValueError, match="process_group is the same for all groups"):
        optimizer.add_param_group({"params": make_params(), "process_group": one_rank})


def test_what_zero_cannot_do_is_refused(one_rank):
    params = make_params()
    with pytest.raises(ValueError, match=r"overlap.*stepfuse.*Adam"):
        ZeroRedundancyOptimizer(params, stepfuse.Adam, overlap_with_ddp=True)
    with pytest.raises(ValueError, match="ema_decay cannot work under ZeroRedundancyOptimizer"):
        ZeroRedundancyOptimizer(params, stepfuse.Adam, ema_decay=0.9)
    inner = ZeroRedundancyOptimizer(params, stepfuse.Adam).optim
    with pytest.raises(ValueError, match="ema_decay cannot work under ZeroRedundancyOptimizer"):
        inner.load_state_dict(stepfuse.Adam(params, ema_decay=0.9).state_dict())
