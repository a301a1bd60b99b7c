"""Compiles Triton kernels for one GPU without having it, and reads their code.

Run it where the interpreter is off. As a script, it prints the counts of docs/gpu.md.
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
from stepfuse.backends.gpu.walks import FLAT_THREADS, FLAT_TILE, PER_THREAD, tile_rows, walk_of
from stepfuse.graph.hyperparameters import Kind
from stepfuse.update.clip_builder import ClipBuilder
from stepfuse.update.update import ProgramVariant

from catalogue import BY_NAME, CASES
from harness import make_params, programs_of, sparse_rows

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
ADAMW, ALL_OPTIONS = BY_NAME["AdamW"], {"max_grad_norm": 1.0, "ema_decay": 0.9, "fused": True}
WEIGHTS = [(torch.float32, 32), *((dtype, bits) for dtype in (torch.bfloat16, torch.float16) for bits in (32, 24, 16))]


def programs(case, dtype=torch.float32, sparse=False, shape=(4, 64), **options):
    (param,) = make_params([shape], dtype)
    param.grad = sparse_rows(param, [0]) if sparse else torch.ones_like(param)
    with mock.patch.object(choice, "backend_for", lambda *_: (GpuRunner, None)):
        return programs_of(case.make([param], **options))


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
        yield from ClipBuilder().build(choices, ProgramVariant(gradient, scalar_dtype=torch.float64)).programs.values()


@cache
def compiled(program, name, target="sm_90", columns=256):
    """The kernel's code in each of its forms, compiled as the runner does."""
    kernel, target = getattr(load_module(gpu_source(program)), name), TARGETS[target]
    tile = {"ROWS": tile_rows(columns, program.sparse, target.warp_size), "COLUMNS": columns}
    constants = tile if "COLUMNS" in kernel.arg_names else {}
    signature = {each: "constexpr" if each in constants else "i64" for each in kernel.arg_names}
    threads = 1 if constants or name.startswith("prologue") else FLAT_THREADS
    options = compiler_options(threads, target.warp_size, target.backend == "hip")
    return triton.compile(ASTSource(kernel, signature, constants), target=target, options=options).asm


def check_all(target):
    is_cuda, count = TARGETS[target].backend == "cuda", 0
    wide = r"{}\.global[\w.:]*\.(v4\.[bf]32|v2\.[bf]64)" if is_cuda else r"(global|buffer)_{}_dwordx4"
    load, store = (wide.format(each) for each in (("ld", "st") if is_cuda else ("load", "store")))
    for program in dict.fromkeys(every_program()):
        module = load_module(gpu_source(program))
        for name in re.findall(r"^def (\w+)", gpu_source(program), re.MULTILINE):
            forms = compiled(program, name, target)
            assert forms["cubin" if is_cuda else "hsaco"]
            code, count = forms["ptx" if is_cuda else "amdgcn"], count + 1
            if not any(each.dtype.itemsize < 4 for each in program.slots):
                assert not re.search(r"(sqrt|div)\.(approx|full)", code), module.__file__
            assert not re.search(r"(sqrt|div|rmi)\S*\.ftz\.f32", code), module.__file__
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


def registers(program, name, columns=256):
    return int(re.search(r"REG:(\d+)", dump(compiled(program, name, columns=columns)["cubin"], "-res-usage"))[1])


def main_loop(program, index, columns=256):
    """The SASS of a stage's loop over aligned memory, and how many elements a thread takes in one pass."""
    listing = dump(compiled(program, f"sweep{index}", columns=columns)["cubin"], "-sass")
    code = {int(at, 16): text for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?) ?;", listing)}
    jumps = [(int(to[1], 16), at) for at, text in code.items() if (to := re.search(r"BRA.* 0x(\w+)", text))]
    loops = [[text for at, text in code.items() if start <= at <= end] for start, end in jumps if start < end]
    loop = min((each for each in loops if any(re.search(r"LDG\S*\.128", text) for text in each)), key=len)
    by_rows = walk_of(program, program.stages[index]).by_rows
    return loop, PER_THREAD if by_rows else FLAT_TILE // FLAT_THREADS


def update_counts(dtype, master_bits, state_dtype):
    """Instructions per element, and registers, of AdamW's update under clipping."""
    (program,) = programs(ADAMW, dtype, master_bits=master_bits, state_dtype=state_dtype, max_grad_norm=1.0)
    loop, elements = main_loop(program, program.writing[0])
    return len(loop) / elements, registers(program, f"sweep{program.writing[0]}")


def norm_counts(dtype):
    """Per element of the clipping norm: all instructions, those in float64, and those that join threads."""
    (program,) = programs(ADAMW, dtype, max_grad_norm=1.0)
    loop, elements = main_loop(program, 0)
    kinds = "", r"\bD(ADD|MUL|FMA|SETP)|F64", "SHFL|BAR|REDUX"
    return [sum(bool(re.search(kind, text)) for text in loop) / elements for kind in kinds]


def sparse_registers(columns):
    (program,) = programs(BY_NAME["SparseAdam"], sparse=True)
    return registers(program, "sweep0", columns)


def check_counts():
    for bits in (32, 24):  # with 8-bit state, these are the longest
        assert update_counts(torch.bfloat16, bits, torch.int8)[0] <= 100
    assert update_counts(torch.bfloat16, 32, torch.float32)[0] <= 100
    assert norm_counts(torch.bfloat16)[1:] == [0, 0]
    assert norm_counts(torch.float32)[1:] == [2, 0]
    assert sparse_registers(64) <= 80


if __name__ == "__main__":
    for weight in WEIGHTS:
        print(*weight, *(update_counts(*weight, state) for state in (torch.float32, torch.bfloat16, torch.int8)))
    print("norm", *((dtype, norm_counts(dtype)) for dtype in (torch.float32, torch.bfloat16, torch.float16)))
    print("sparse registers", {columns: sparse_registers(columns) for columns in (1, 16, 64, 128, 256)})
