"""Threads, processes, the disk cache and the machine code."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor

import numba
import pytest
import torch

import stepfuse
from stepfuse.backends.cpu import native, threads
from stepfuse.graph.nodes import Level

from catalogue import BY_NAME, every_case
from harness import (
    assert_identical,
    clones,
    finish,
    make_params,
    programs_of,
    random_grads,
    run_python,
    snapshot,
    start_python,
    step,
)

TRAIN = """
    import torch, stepfuse
    param = torch.nn.Parameter(torch.ones(200_000))
    optimizer = stepfuse.SGD([param], lr=0.25)
    param.grad = torch.ones(200_000)
    optimizer.step()
    assert param.eq(0.75).all() and "cpu, fused" in optimizer.explain()
"""


def test_the_cache_survives_a_race_and_damage_and_needs_no_compiler(tmp_path):
    environment = {"STEPFUSE_CACHE_DIR": str(tmp_path), "PATH": ""}
    for process in [start_python(TRAIN, **environment) for _ in range(4)]:
        finish(process)
    (machine_code,) = tmp_path.rglob("*.bin")
    written = machine_code.stat().st_mtime_ns
    run_python(TRAIN, **environment)
    assert machine_code.stat().st_mtime_ns == written

    size = machine_code.stat().st_size
    machine_code.write_bytes(machine_code.read_bytes()[: size // 2])
    run_python(TRAIN, **environment)
    assert machine_code.stat().st_size > size // 2


def test_a_step_needs_nowhere_to_write(tmp_path):
    (tmp_path / "file").touch()
    code = "    import tempfile, torch._dynamo\n    tempfile.tempdir = '/nowhere'" + TRAIN
    run_python(code, STEPFUSE_CACHE_DIR=str(tmp_path / "file" / "cache"))
    assert [each.name for each in tmp_path.iterdir()] == ["file"]


@pytest.mark.parametrize("imports_first", [False, True])
def test_a_forked_child_can_step(imports_first):
    code = f"""
        import os, signal, torch
        {"import stepfuse" * imports_first}
        torch.ones(10**6).sqrt()  # starts torch's threads
        if not os.fork():
            signal.alarm(120)
            import harness, stepfuse
            for cls in (stepfuse.AdamW, stepfuse.Adafactor, stepfuse.Muon):
                params = [torch.nn.Parameter(torch.zeros(10, 100)) for _ in range(60)]
                harness.step(cls(params))
                assert all(param.any() for param in params)
            os._exit(torch.get_num_threads() != 2)
        print(os.wait()[1])
    """
    assert run_python(code, OMP_NUM_THREADS="2").strip() == "0"


@pytest.mark.parametrize(
    ("setting", "reasons"),
    [
        ({"NUMBA_CPU_NAME": "generic"}, ["no float16 instructions", "cpu, fused"]),
        ({"NUMBA_DISABLE_JIT": "1"}, ["NUMBA_DISABLE_JIT"] * 2),
    ],
    ids=["generic", "no JIT"],
)
def test_numbas_settings_are_no_obstacle(setting, reasons):
    code = """
        import torch, stepfuse, harness
        for dtype in (torch.float16, torch.bfloat16):
            param = torch.nn.Parameter(torch.ones(2, 40, dtype=dtype))
            optimizer = stepfuse.Adam([param], lr=0.5, master_bits=24)
            harness.step(optimizer, [torch.ones_like(param)])
            assert param.eq(0.5).all()
            print(repr(optimizer.explain()))
    """
    lines = run_python(code, **setting).splitlines()
    assert [reason in line for reason, line in zip(reasons, lines, strict=True)] == [True, True]


def test_triton_is_optional():
    code = "    import sys\n    sys.modules['triton'] = None" + TRAIN
    code += "    print(stepfuse.backends.choice.backend_for(torch.device('cuda'), set())[1])"
    assert run_python(code).startswith("Triton is not installed")


@pytest.mark.parametrize("openmp", [True, False])
def test_optimizers_on_separate_threads(openmp, monkeypatch):
    if not openmp:
        monkeypatch.setattr(threads, "_openmp_parallel", None)
    params = make_params([(300, 1000)])
    grads = random_grads(params)

    def train(_):
        optimizer = BY_NAME["LAMB"].make(clones(params))
        for _ in range(20):
            step(optimizer, grads)
        return snapshot(optimizer)

    with ThreadPoolExecutor(3) as pool:
        for result in pool.map(train, range(3)):
            assert_identical(result, train(0))


@every_case
def test_kernels_are_vectorised_and_stay_in_float32(case):
    source = (optimizer := case.make(make_params([(4, 4)]))).explain(code=True)
    namespace = {"__name__": __name__}
    exec(source[source.index("import numpy") :], namespace)
    code = native.compile_function(namespace["kernel"], case.name).inspect_llvm()
    assert "store <16 x float>" in code
    reductions = [each for program in programs_of(optimizer) for each in program.reductions]
    assert ("<16 x double>" in code) == bool(reductions)  # only sums are wide
    narrows = re.search(r"fptrunc[\w ]* <16 x double>", code)
    assert bool(narrows) == any(each.level is Level.COLUMN for each in reductions)


def test_other_processors_get_the_same_results(tmp_path):
    """Without AVX-512, masked accesses and 16-bit conversions become quite different code."""
    if not numba.core.codegen.get_host_cpu_features().count("+avx2") or sys.platform != "linux":
        pytest.skip("needs an x86 processor")
    code = """
        import torch, stepfuse, harness
        torch.manual_seed(0)
        params = harness.make_params([(3, 300), (9,)], torch.float16)
        harness.step_all(stepfuse.LAMB(params, state_dtype=torch.int8), steps=3)
        print([param.tolist() for param in params])
    """
    older = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "", "STEPFUSE_CACHE_DIR": str(tmp_path)}
    assert run_python(code, **older) == run_python(code)


@pytest.mark.parametrize(
    ("dtype", "value", "size"),
    [(torch.float32, 0.1, 2**24), (torch.float16, 1e-4, 2**20), (torch.float16, 300, 2**20), (torch.float32, 1e25, 99)],
)
def test_norms_do_not_drift(dtype, value, size):
    param = torch.nn.Parameter(torch.zeros(size, dtype=dtype))
    optimizer = stepfuse.SGD([param], max_grad_norm=1.0)
    (grad,) = step(optimizer, [torch.full_like(param, value)])
    exact = grad[0].item() * size**0.5
    assert optimizer.grad_norm.item() == pytest.approx(exact, rel=1e-6)
    assert stepfuse.clip_grad_norm_(param, 1.0).item() == pytest.approx(exact, rel=1e-6)
