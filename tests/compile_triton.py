"""Compiles Triton kernels for one GPU without having it, and reads their code.

Run it where the interpreter is off. `python tests/compile_triton.py` prints the counts of docs/gpu.md.
"""

import re
import subprocess
import tempfile
from functools import cache
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from stepfuse.backends import choice
from stepfuse.backends.cache import load_module
from stepfuse.backends.gpu.launcher import compiler_options
from stepfuse.backends.gpu.runner import GpuRunner
from stepfuse.backends.gpu.source import gpu_source
from stepfuse.backends.gpu.walks import FLAT_THREADS, FLAT_TILE, ROWS_TILE, walk_of
from stepfuse.graph.hyperparameters import Kind
from stepfuse.graph.nodes import Level
from stepfuse.update.clip_builder import ClipBuilder
from stepfuse.update.update import Variant

from catalogue import BY_NAME, CASES
from harness import make_params, programs_of, sparse_rows

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
ADAMW, ALL_OPTIONS = BY_NAME["AdamW"], {"max_grad_norm": 1.0, "ema_decay": 0.9}
WEIGHTS = [(torch.float32, 32), *((dtype, bits) for dtype in (torch.bfloat16, torch.float16) for bits in (32, 24, 16))]


def programs(case, dtype=torch.float32, sparse=False, shape=(4, 64), **options):
    (param,) = make_params([shape], dtype)
    param.grad = sparse_rows(param, [0]) if sparse else torch.ones_like(param)
    with mock.patch.object(choice, "backend_for", lambda *_: (GpuRunner, None)):
        return list(programs_of(case.make([param], **options)))


def every_program():
    for case in CASES:
        yield from programs(case)
    yield from programs(BY_NAME["SparseAdam"], sparse=True)
    yield from programs(BY_NAME["NAdam"], torch.float64, decay=max)
    yield from programs(BY_NAME["Adafactor"], shape=(64,))
    yield from programs(ADAMW, torch.bfloat16, **ALL_OPTIONS)
    yield from programs(ADAMW, torch.float16, master_bits=16)
    yield from programs(ADAMW, torch.bfloat16, state_dtype=torch.int8, master_bits=24)
    yield from programs(ADAMW, torch.bfloat16, sparse=True, state_dtype=torch.int8, **ALL_OPTIONS)
    choices = (("max_norm", Kind.POSITIVE), ("error_if_nonfinite", True))
    for gradient in ("dense", "sparse"):
        yield from ClipBuilder().build(choices, Variant(gradient, scalar_dtype=torch.float64)).programs.values()


@cache
def compiled(program, name, target="sm_90", columns=256):
    """The kernel's code in each of its forms, compiled as the runner does."""
    kernel, target = getattr(load_module(gpu_source(program)), name), TARGETS[target]
    constants = {"COLUMNS": columns} if "COLUMNS" in kernel.arg_names else {}
    signature = {each: "constexpr" if each in constants else "i64" for each in kernel.arg_names}
    options = compiler_options(1 if constants or name.startswith("prologue") else FLAT_THREADS, target.backend == "hip")
    return triton.compile(ASTSource(kernel, signature, constants), target=target, options=options).asm


def check_all(target):
    is_cuda, count = TARGETS[target].backend == "cuda", 0
    wide = r"{}\.global[\w.:]*\.(v4\.[bf]32|v2\.[bf]64)" if is_cuda else r"global_{}_dwordx4"
    load, store = (wide.format(each) for each in (("ld", "st") if is_cuda else ("load", "store")))
    for program in dict.fromkeys(every_program()):
        module = load_module(gpu_source(program))
        for name in re.findall(r"^def (\w+)", gpu_source(program), re.MULTILINE):
            forms = compiled(program, name, target)
            assert forms["cubin" if is_cuda else "hsaco"]
            code, count = forms["ptx" if is_cuda else "amdgcn"], count + 1
            assert not re.search(r"(sqrt|div)\.(approx|full)", code), module.__file__
            if name.startswith("sweep") and not program.sparse:
                stage = program.stages[int(name.removeprefix("sweep"))]
                assert re.search(load, code), (module.__file__, name)
                assert not stage.stores or re.search(store, code), (module.__file__, name)
    print(count)


def dump(cubin, option):
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, option, file.name], text=True)


def registers(forms):
    return int(re.search(r"REG:(\d+)", dump(forms["cubin"], "-res-usage"))[1])


def main_loop(program, index, columns=256):
    """The SASS of a stage's loop over aligned memory, and how many elements a thread takes in one pass."""
    listing = dump(compiled(program, f"sweep{index}", columns=columns)["cubin"], "-sass")
    code = {int(at, 16): text for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?) ?;", listing)}
    jumps = [(int(to[1], 16), at) for at, text in code.items() if (to := re.search(r"BRA.* 0x(\w+)", text))]
    loops = [[text for at, text in code.items() if start <= at <= end] for start, end in jumps if start < end]
    loop = min((each for each in loops if any(re.search(r"LDG\S*\.128", text) for text in each)), key=len)
    by_rows = walk_of(program, program.stages[index]).by_rows
    return loop, ROWS_TILE // 32 if by_rows else FLAT_TILE // FLAT_THREADS


def instructions_per_element(dtype, master_bits, state_dtype):
    """Of AdamW's update under clipping."""
    (program,) = programs(ADAMW, dtype, master_bits=master_bits, state_dtype=state_dtype, max_grad_norm=1.0)
    loop, elements = main_loop(program, program.writing[0])
    return len(loop) / elements


if __name__ == "__main__":
    for weight in WEIGHTS:
        print(
            *weight,
            *(instructions_per_element(*weight, state) for state in (torch.float32, torch.bfloat16, torch.int8)),
        )
