"""The back end of torch operations: what reaches the device, and that its two ways of running a program agree."""

import gc
import math
import random
import warnings
import weakref

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import stepfuse
from stepfuse import ops
from stepfuse.backends import choice
from stepfuse.backends.eager import EagerRunner, multitensor, noise, reductions, waves
from stepfuse.backends.eager.dialects import ON_ONE_TENSOR
from stepfuse.backends.eager.listing import Listing
from stepfuse.backends.eager.lowering import Lowering
from stepfuse.backends.gpu.runner import GpuRunner
from stepfuse.graph.interpreter import evaluate, number_function
from stepfuse.graph.nodes import PARAM, Level, node, slot
from stepfuse.graph.values import Value, cast
from stepfuse.storage.formats import Master, Stochastic

from catalogue import BY_NAME, CASES, elementwise_cases, every_case, only, over
from harness import SHAPES, Twins, assert_identical, assert_near, clones, make_params, random_grads, snapshot, step

FORMATS = [
    (torch.bfloat16, {}),
    (torch.float16, {"master_bits": 24}),
    (torch.bfloat16, {"master_bits": 16, "state_dtype": torch.int8}),
]


@pytest.fixture(autouse=True)
def _without_kernels(monkeypatch):
    monkeypatch.setenv("STEPFUSE_KERNELS", "0")


@pytest.fixture
def as_on_a_device(monkeypatch):
    """CPU tensors take the path of a device that cannot be read without a wait."""
    monkeypatch.setattr(multitensor, "is_host", lambda device: False)


class DeviceCalls(TorchDispatchMode):
    """The calls that involve the meta device, and the most bytes that their results hold at once."""

    def __init__(self):
        super().__init__()
        self.names, self.dtypes, self.peak, self._alive = [], set(), 0, {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        inputs, outputs = ([x for x in tree_leaves(each) if torch.is_tensor(x)] for each in ((args, kwargs), result))
        if any(each.is_meta for each in (*inputs, *outputs)):
            self.names.append(func.__name__)
            self.dtypes |= {each.dtype for each in (*inputs, *outputs)}
            old = {each.untyped_storage()._cdata for each in inputs}
            for storage in (each.untyped_storage() for each in outputs):
                if storage._cdata not in old:
                    self._alive[weakref.ref(storage, self._alive.pop)] = storage.nbytes()
            self.peak = max(self.peak, sum(self._alive.values()))
        return result


def calls_on_meta(make, count, dtype=torch.float32, shape=(8, 64)):
    params = [torch.nn.Parameter(torch.empty(shape, dtype=dtype, device="meta")) for _ in range(count)]
    optimizer = make(params)
    step(optimizer, list(map(torch.empty_like, params)))
    with DeviceCalls() as calls:
        optimizer.step()
    return calls


@elementwise_cases
def test_device_calls_do_not_grow_with_the_tensors(case):
    few, many = (calls_on_meta(case.make, count) for count in (12, 24))
    assert few.names == many.names != []


@every_case
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_device_gets_no_float64_and_no_wait(case, dtype):
    """Reading a meta tensor raises, as does a copy from it."""
    calls = calls_on_meta(lambda params: case.make(params, ema_decay=0.9), 2, dtype)
    assert dtype in calls.dtypes and torch.float64 not in calls.dtypes


def test_a_rate_on_the_device_is_not_read(monkeypatch):
    monkeypatch.setattr(multitensor, "read", None)
    for name in ("AdamW", "LAMB", "LARS", "Adafactor"):

        def make(params, name=name):
            optimizer = BY_NAME[name].make(params)
            optimizer.param_groups[0]["lr"] = torch.empty((), device="meta")
            return optimizer

        assert calls_on_meta(make, 2).dtypes <= {torch.float32, torch.bool}


@over([case for case in CASES if case.namesake and not case.is_matrix_rule and case.name not in ("SparseAdam", "ASGD")])
def test_temporaries_are_no_larger_than_foreachs(case):
    """torch's ASGD reads its device, so it cannot run on this one."""
    ours = calls_on_meta(case.make, 12)
    theirs = calls_on_meta(lambda params: case.namesake(params, foreach=True, **case.settings), 12)
    assert ours.peak <= theirs.peak


@only("AdamW", "Adagrad", "RMSprop", "NAdam")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("count, shape", [(2, (4096, 4096)), (100, (512, 512))])
def test_16_bit_temporaries_are_no_larger_than_foreachs(case, dtype, count, shape):
    makers = case.make, lambda params: case.namesake(params, foreach=True, **case.settings)
    ours, theirs = (calls_on_meta(make, count, dtype, shape).peak for make in makers)
    assert 0 < ours <= theirs


def test_the_table_holds_every_draw_equally_often():
    """From any start, and across its end."""
    draws = noise.read_table([77_777], [2**19], 2**33 + 5, torch.device("cpu"))
    assert draws.bincount().tolist() == [8] * 2**16


def test_draws_are_unrelated_between_steps_tensors_entries_and_neighbours():
    @ops.rule(a=ops.Signed(), b=ops.Signed())
    def update(p, g, state, hp):
        state.a = state.b = g
        return p

    params = make_params([(4096,)] * 3)
    optimizer = type("Keep", (stepfuse.Optimizer,), {"rule": update})(params, {}, state_dtype=torch.bfloat16)
    coins = []
    for _ in range(4):
        step(optimizer, [torch.full_like(each, 1 + 2**-8) for each in params])
        coins += [(optimizer.state[each][key] > 1) * 2.0 - 1 for each in params for key in "ab"]
    coins = torch.stack([*coins, *(coins[0].roll(by) for by in (1, 2, 64, 512))])
    assert (coins @ coins.T / 4096 - torch.eye(len(coins))).abs().max() < 5 / math.sqrt(4096)


def lowered(value, inputs):
    listing = Listing({}, [Lowering({}, False)(value.node)], ON_ONE_TENSOR)
    exec(listing.text, functions := {"torch": torch, **ON_ONE_TENSOR})
    scalars = number_function([each for each, _ in listing.scalars], [])([])
    return functions["sweep"](*map(inputs.get, listing.tensors), *scalars)[0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_shortcuts_give_what_the_formats_define(dtype):
    """On every high half, with the low halves and draws that carry or tie."""
    edges = torch.tensor([0, 1, 0x1000, 0x7FFF, 0x8000, 0xFFFF], dtype=torch.int32)
    high, low, draws = torch.cartesian_prod(torch.arange(2**16, dtype=torch.int32), edges, edges).T.contiguous()
    inputs = {slot("x", torch.float32): (high << 16 | low).view(torch.float32), slot("draw", torch.int32): draws}
    x, draw = map(Value, inputs)

    def both(value):
        return lowered(value, inputs), evaluate([value.node], lambda _: False, inputs.get)[0]

    for signed in (True, False):
        assert_identical(*both(*Stochastic("x", dtype, signed=signed).encode(x, lambda: draw)))
    for bits in (8, 16):
        master = Master(PARAM, dtype, remainder_bits=bits)
        weights, *remainders = map(both, master.encode(x, lambda: draw))
        assert_identical(*weights)
        for ours, defined in remainders:
            assert ours.eq(defined)[weights[0].isfinite()].all()
        inputs |= zip(master.slots, (ours for ours, _ in (weights, *remainders)), strict=True)
        ours, defined = both(master.decode())
        is_tiny = weights[0].float().abs() < 2**-100
        assert_identical(ours[~is_tiny], defined[~is_tiny])
        assert (ours - defined)[is_tiny].abs().max() <= 2**-108


@every_case
@pytest.mark.usefixtures("as_on_a_device")
def test_the_devices_path_matches_the_oracle(case):
    """With a rate on the device, and counts that differ."""
    twins = Twins(case, make_params(case.shapes([*SHAPES[:2], (6, 4)])))
    for missing in (None, 0, None, None):
        twins.step([None if at == missing else grad for at, grad in enumerate(random_grads(twins.params))])
        group = twins.ours.param_groups[0]
        group["lr"] = torch.as_tensor(group["lr"], dtype=torch.float64)
    twins.check()


@pytest.mark.usefixtures("as_on_a_device")
@pytest.mark.parametrize("size", [1e25, 1e-25])
@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 1e30}])
def test_norms_on_a_device_have_the_range_of_float64(size, options):
    twins = Twins(BY_NAME["LARS"], make_params([(5, 67), (0, 3), (7,)]), {"lr": 0.5, "eps": 0.0}, **options)
    twins.step([grad * size for grad in random_grads(twins.params)])
    twins.check()


@only("AdamW", "LAMB", "Muon")
@pytest.mark.parametrize("dtype, options", [(torch.float32, {}), *FORMATS])
def test_the_size_of_waves_changes_no_result(case, dtype, options, monkeypatch):
    params = make_params([(9, 300), (0, 40), (4, 40), (6, 8, 3, 3), (3, 50)], dtype)
    params[3].data = params[3].data.contiguous(memory_format=torch.channels_last)
    whole, divided = case.make(params, **options), case.make(clones(params), **options)
    for _ in range(2):
        grads = step(whole)
        with monkeypatch.context() as small:
            small.setattr(waves, "_PER_THREAD", 400 // torch.get_num_threads())
            step(divided, grads)
    assert_identical(snapshot(divided), snapshot(whole))


@every_case
def test_a_gradient_may_be_its_parameter(case):
    params = make_params(case.shapes(SHAPES))
    aliased, apart = case.make(params), case.make(copies := clones(params))
    for _ in range(2):
        step(aliased, [each.detach() for each in params])
        step(apart, [each.detach().clone() for each in copies])
    assert_identical(snapshot(aliased), snapshot(apart))


def random_rule(seed):
    """Sums, products and choices of small whole numbers and halves, which are exact in any order."""

    @ops.rule(step=ops.Count(), a=ops.Signed(), b=ops.Signed())
    def update(p, g, state, hp):
        pick = random.Random(seed).choice
        values, numbers = [p, g, state.a, state.b], [hp.lr, 1 - hp.lr, state.step, 2.0, 0.0, 1.0]
        makers = [
            lambda x, y, s: x + y,
            lambda x, y, s: x - s * y,
            lambda x, y, s: s - x,
            lambda x, y, s: -x * s + y,
            lambda x, y, s: hp.lr * x + (1 - hp.lr) * y,
            lambda x, y, s: x - s * (y + hp.lr * g) / (abs(ops.sign(y)) + 1),
            lambda x, y, s: x + s * y * ops.sign(x),
            lambda x, y, s: s / (abs(ops.sign(x)) + 1) * y,
            lambda x, y, s: ops.lerp(x, y, s),
            lambda x, y, s: ops.clamp(x, -2.0, s),
            lambda x, y, s: ops.minimum(x, y),
            lambda x, y, s: ops.where(x < y, s, 2.0),
            lambda x, y, s: ops.where((x >= s) | (y == 0), x, y),
            lambda x, y, s: ops.where(x * y < 0, 0.0, y),
            lambda x, y, s: ops.where(state.step == 1, s, x),
            lambda x, y, s: x * ((x != y) & ~(y <= s) ^ (state.step > 1)),
        ]
        for _ in range(5):
            values.append(pick(makers)(pick(values), pick(values), pick(numbers)))
        state.a, state.b = pick(values), pick(values[3:])
        return pick(values[-2:])

    return type("Random", (stepfuse.Optimizer,), {"rule": update})


@pytest.mark.parametrize("on_host", [True, False])
@pytest.mark.parametrize("options", [{}, {"state_dtype": torch.bfloat16}])
def test_random_rules_match_the_interpreter(options, on_host, monkeypatch):
    monkeypatch.setattr(multitensor, "is_host", lambda device: on_host)
    for seed in range(60):
        params = [torch.nn.Parameter(torch.randint(-3, 4, (n,)).float()) for n in (40, 9)]
        fused, plain = (
            random_rule(seed)(each, {"lr": torch.tensor(0.25)}, **options) for each in (params, clones(params))
        )
        for missing in (0, None):
            grads = [None if at == missing else torch.randint_like(each, -3, 4) for at, each in enumerate(params)]
            step(fused, grads)
            with monkeypatch.context() as tensorwise:
                new_inner = EagerRunner._new_inner
                tensorwise.setattr(EagerRunner, "_new_inner", lambda self, _, new=new_inner: new(self, True))
                step(plain, grads)
        assert_identical(snapshot(fused), snapshot(plain))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: ops.where(x < y, x * 2, y),
        lambda x, y: ops.where(x <= y, 1.0, 2.0),
        lambda x, y: ops.where(x == y, math.inf, 2.0),
        lambda x, y: ops.where(x != 0, y, 0.0),
        lambda x, y: ops.where(x * y < 0, 0.0, y),
        lambda x, y: y * (x == 1),
        lambda x, y: ops.where(x < 1, x, 1.0),
        lambda x, y: ops.maximum(x, y),
        lambda x, y: ops.sign(x),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_choices_treat_infinities_and_nan_as_where_does(function, dtype):
    specials = torch.tensor([0.0, 1.0, -2.0, math.inf, -math.inf, math.nan], dtype=dtype)
    x, y = torch.cartesian_prod(specials, specials).T.contiguous()
    inputs = {slot("x", dtype): x, slot("y", dtype): y}
    (expected,) = evaluate([function(*map(Value, inputs)).node], lambda _: False, inputs.get)
    cls = type("Choice", (stepfuse.Optimizer,), {"rule": ops.rule()(lambda p, g, state, hp: function(p, g))})
    param = torch.nn.Parameter(x.clone())
    step(cls([param], {}), [y])
    assert_identical(param.detach(), expected)


def test_numbers_on_the_host_follow_ieee_as_tensors_do():
    leaves = [slot(name, torch.float64, Level.TENSOR) for name in "xy"]
    x, y = map(Value, leaves)
    values = [x / y, x**y, ops.sqrt(x), ops.log(x), ops.exp(x), ops.floor(x), ops.minimum(x, y), cast(x, torch.float32)]
    roots = [each.node for each in values]
    specials = torch.tensor([0.0, -0.5, 1e300, math.inf, math.nan], dtype=torch.float64)
    columns = torch.cartesian_prod(specials, specials).T
    expected = torch.stack(evaluate(roots, lambda _: False, dict(zip(leaves, columns, strict=True)).get))
    one_by_one = list(zip(*map(number_function(roots, leaves), columns.T.tolist()), strict=True))
    for results in (one_by_one, number_function(roots, leaves, leaves)(columns.tolist())):
        torch.testing.assert_close(torch.tensor(results, dtype=torch.float64), expected, equal_nan=True)


@only("AdamW", "NAdam", "LARS", "Adafactor")
@pytest.mark.parametrize("mode", ["real", "fake"])
def test_a_trace_replays_counts_and_skips(case, mode):
    params = make_params()
    live, traced = (case.make(each, max_grad_norm=1.0) for each in (params, clones(params)))
    for optimizer in (live, traced):
        torch.manual_seed(1)
        step(optimizer)
    held = traced.param_groups[0]["params"], list(traced.state.values())

    def train(weights, states, grads):
        optimizer = case.make(weights, max_grad_norm=1.0)
        optimizer.state.update(zip(weights, states, strict=True))
        step(optimizer, grads)

    graph = make_fx(train, tracing_mode=mode)(
        *snapshot(traced)[:1], list(snapshot(traced)[1].values()), random_grads(params)
    )
    for scale in (1.0, math.nan, 0.01):
        grads = step(live, [grad * scale for grad in random_grads(params)])
        with torch.no_grad():
            graph(*held, grads)
    for ours, expected in zip(tree_leaves(snapshot(traced)), tree_leaves(snapshot(live)), strict=True):
        assert_near(ours, expected, 5e-6)


@pytest.mark.parametrize("on_host", [True, False])
def test_sums_and_maxima_of_each_tensor(on_host, monkeypatch):
    monkeypatch.setattr(multitensor, "is_host", lambda device: on_host)
    monkeypatch.setattr(waves, "_PER_THREAD", 64)
    monkeypatch.setattr(reductions, "_LARGEST_COPY", 50)

    def update(p, g, state, hp):
        return p + ops.total(g) + 1000 * Value(node("max", (g.node,), torch.float64, Level.TENSOR))

    params = [torch.nn.Parameter(torch.zeros(size)) for size in (4000, 0, 3, 4000)]
    grads = [torch.randint_like(each, -9, -1) for each in params]
    grads[3][7] = math.nan
    step(type("Sums", (stepfuse.Optimizer,), {"rule": ops.rule()(update)})(params, {}), grads)
    for at in (0, 2, 3):
        assert_identical(params[at].detach(), (grads[at].sum() + 1000 * grads[at].max()).expand_as(grads[at]))


@only("LAMB", "Muon", "Adafactor")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_step_keeps_no_gradient(case, dtype):
    optimizer = case.make(make_params([(4, 5)], dtype))
    gc.disable()
    try:
        grad = weakref.ref(step(optimizer)[0])
        optimizer.zero_grad()
        assert grad() is None
    finally:
        gc.enable()


def test_fake_tensors_are_stepped_without_reading_them():
    with FakeTensorMode():
        optimizer = stepfuse.LAMB(make_params(dtype=torch.bfloat16), max_grad_norm=1.0)
        step(optimizer)
    assert [each["exp_avg"].shape for each in optimizer.state.values()] == SHAPES


def test_a_triton_that_cannot_work_is_reported_once(monkeypatch):
    obstacle = "Triton finds no compiler; install one"
    monkeypatch.setattr(GpuRunner, "obstacle", lambda *_: obstacle)
    choice._warn_once.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert choice.backend_for(torch.device("cuda"), {torch.float32})[0] is EagerRunner
        monkeypatch.delenv("STEPFUSE_KERNELS")
        assert choice.backend_for(torch.device("mps"), {torch.float32})[0] is EagerRunner
        assert not caught
        for index in (0, 1):
            assert choice.backend_for(torch.device("cuda", index), {torch.float32}) == (EagerRunner, obstacle)
    assert [obstacle in str(each.message) for each in caught] == [True]
