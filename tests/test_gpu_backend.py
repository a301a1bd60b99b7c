"""What is particular to the Triton back end. The other test files run on it too."""

import pytest
import torch

import stepfuse
from stepfuse.backends import choice
from stepfuse.backends.gpu import runner
from stepfuse.backends.gpu.launcher import Kernel
from stepfuse.backends.gpu.runner import GpuRunner

from catalogue import BY_NAME, CASES, only, over
from harness import (
    SHAPES,
    Twins,
    assert_identical,
    assert_near,
    clones,
    make_params,
    random_grads,
    run_python,
    snapshot,
    sparse_rows,
    step,
    step_all,
)

on_gpu_back_ends = pytest.mark.parametrize(
    "backend", [pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("triton", "gpu")]
)

never_waiting = over([case for case in CASES if case.name != "SOAP"])  # it reads its counts


@pytest.mark.triton
@pytest.mark.parametrize("target", ["sm_80", "sm_90", "gfx942"])
def test_kernels_compile_with_16_byte_accesses(target, tmp_path):
    code = "import sys, compile_triton; compile_triton.check_all(sys.argv[1])"
    assert int(run_python(code, target, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path))) > 60


@pytest.mark.triton
def test_kernels_compile_within_their_counts(tmp_path):
    code = "import compile_triton; compile_triton.check_counts(); print('within')"
    assert run_python(code, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path)) == "within\n"


@pytest.fixture
def commands(monkeypatch):
    """The names of the kernels that are launched, and "upload" for each copy of tables."""
    names, launch, upload = [], Kernel.launch, runner.upload
    monkeypatch.setattr(Kernel, "launch", lambda self, *args: names.append(self.name) or launch(self, *args))
    monkeypatch.setattr(runner, "upload", lambda *args, **kwargs: names.append("upload") or upload(*args, **kwargs))
    return names


@on_gpu_back_ends
@only("NAdam", "LARS", "SparseAdam")
def test_launches_do_not_grow_with_the_tensors(case, backend, use_backend, commands):
    device, counts = use_backend(backend), []
    for tensors in (2, 20):
        params = make_params([(3, 8)] * tensors, device=device)
        optimizer = case.make([{"params": [param]} for param in params], max_grad_norm=1.0)
        commands.clear()
        step(optimizer, [sparse_rows(param, [1, 1]) for param in params] if case.name == "SparseAdam" else None)
        counts.append(len(commands))
    assert 0 < counts[0] == counts[1] <= 6


@on_gpu_back_ends
def test_clipping_with_rates_on_the_device_is_one_upload_and_four_launches(backend, use_backend, commands):
    device = use_backend(backend)
    dtypes = torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64
    rates = [torch.tensor(1 / 3 if dtype.is_floating_point else 1, dtype=dtype, device=device) for dtype in dtypes]
    params = make_params([(3, 8)] * len(rates), device=device)
    by_address, by_value = (
        stepfuse.AdamW([{"params": [p], "lr": lr} for p, lr in zip(tensors, lrs, strict=True)], max_grad_norm=1.0)
        for tensors, lrs in ((params, rates), (clones(params), [each.item() for each in rates]))
    )
    grads = step(by_address)
    assert commands == ["upload", "sweep0", "finish0", "prologue1", "sweep1"]
    step(by_value, grads)
    assert_identical(snapshot(by_address), snapshot(by_value))


@on_gpu_back_ends
def test_hot_ids_are_added_in_a_tree(backend, use_backend, commands):
    """The runs end on both sides of each level's limit, and start anywhere among a node's keys."""
    params = make_params([(9, 3), (5, 4), (3, 40)], torch.float64, use_backend(backend))
    repeats = [3, 17, 16, 33, 1, 257, 0, 256, 18], [600, 0, 15, 32, 2], [1, 0, 20]
    ids = [torch.repeat_interleave(torch.tensor(each))[torch.randperm(sum(each))] for each in repeats]
    before = clones(params)
    grads = step(stepfuse.SGD(params, lr=1.0), list(map(sparse_rows, params, ids)))
    for param, old, grad in zip(params, before, grads, strict=True):
        assert_near(param, old - grad.to_dense(), 1e-13)
    assert commands.count("add_duplicates") == 3 * commands.count("sweep0")


@on_gpu_back_ends
def test_the_approximate_root_keeps_subnormal_numbers(backend, use_backend):
    param = torch.nn.Parameter(torch.zeros(8, dtype=torch.bfloat16, device=use_backend(backend)))
    step(stepfuse.Adam([param], lr=1.0, eps=0, master_bits=24), [torch.full_like(param, 2.0**-62)])
    assert param.eq(-1).all()


@on_gpu_back_ends
def test_one_optimizer_spans_two_back_ends(backend, use_backend, monkeypatch):
    device = use_backend("cpu" if backend == "triton" else backend)
    if backend == "triton":  # float64 stands in for the second device
        usual = choice.backend_for
        monkeypatch.setattr(
            choice,
            "backend_for",
            lambda at, dtypes: (GpuRunner, None) if torch.float64 in dtypes else usual(at, dtypes),
        )
    twins = Twins(BY_NAME["LARS"], make_params() + make_params(dtype=torch.float64, device=device), max_grad_norm=1.0)
    grads = step(twins.ours)
    twins.step_oracle([grad.cpu().double() / twins.ours.grad_norm.item() for grad in grads])
    twins.check(5e-6)
    assert twins.ours.grad_norm.item() == pytest.approx(
        torch.cat([grad.cpu().flatten() for grad in grads]).norm().item()
    )
    assert "cpu, fused" in twins.ours.explain() and "gpu, fused" in twins.ours.explain()


@on_gpu_back_ends
@pytest.mark.parametrize("options", [{}, {"state_dtype": torch.int8}], ids=["flat", "blocks"])
def test_aligned_and_unaligned_tensors_agree(options, backend, use_backend):
    (aligned,) = make_params([(40, 272)], device=use_backend(backend))
    shifted = torch.nn.Parameter(aligned.new_empty(aligned.numel() + 1)[1:].view_as(aligned).copy_(aligned))
    a, b = (stepfuse.AdamW([each], **options) for each in (aligned, shifted))
    step_all(a, b, steps=2)
    torch.testing.assert_close(shifted, aligned)


@pytest.mark.gpu
@never_waiting
def test_a_dense_step_never_waits(case):
    params = make_params(case.shapes(SHAPES), device="cuda")
    optimizer = case.make(params, lr=torch.tensor(0.01, device="cuda"), max_grad_norm=1.0, ema_decay=0.9)
    grads = step(optimizer)
    torch.cuda.set_sync_debug_mode("error")
    try:
        step(optimizer, [grad.clone() for grad in grads])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert optimizer.state[params[0]]["ema_step"] == 2


@pytest.mark.gpu
@never_waiting
@pytest.mark.parametrize("after_a_load", [False, True])
def test_graph_capture(case, after_a_load):
    params, rate = make_params(case.shapes(SHAPES), device="cuda"), torch.tensor(0.01, device="cuda")
    graphed, plain = (case.make(each, lr=rate, max_grad_norm=1.0) for each in (params, clones(params)))
    graphed.preinitialize()
    static = random_grads(params)
    if case.is_matrix_rule:  # torch's libraries set themselves up on first use
        step(plain, step(graphed, static))
    if after_a_load:  # the plan is then made during the capture
        graphed.load_state_dict(graphed.state_dict())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step(graphed, static)
    step(plain, step(graphed))
    for _ in range(3):
        rate.mul_(0.5)
        torch._foreach_copy_(static, step(plain))
        graph.replay()
        assert graphed.grad_norm == plain.grad_norm
        step(plain, step(graphed))  # an ordinary step must not disturb the graph's tables
    assert_identical(snapshot(graphed), snapshot(plain))


@pytest.mark.gpu
def test_the_current_stream_and_the_parameters_device_are_used():
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    param = torch.nn.Parameter(torch.zeros(1 << 20, device=device))
    optimizer, stream = stepfuse.SGD([param], lr=1.0), torch.cuda.Stream(device)
    step(optimizer, [torch.zeros_like(param)])
    torch.cuda.synchronize(device)
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)
        param.grad.fill_(1)
        with torch.cuda.device(0):
            optimizer.step()
    stream.synchronize()
    assert param.eq(-1).all()


@pytest.mark.gpu
def test_a_tensor_past_two_to_the_31():
    param = torch.nn.Parameter(torch.ones(2**31 + 100, dtype=torch.bfloat16, device="cuda"))
    optimizer = stepfuse.SGD([param], lr=0.5, master_bits=16, max_grad_norm=1e9)
    step(optimizer, [torch.ones_like(param)])
    assert param.min() == param.max() == 0.5
    assert optimizer.grad_norm.item() == pytest.approx(param.numel() ** 0.5)
