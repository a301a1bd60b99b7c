"""Compiles Triton kernels for one GPU without having it. Run in a process where the interpreter is off."""

import re

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from stepfuse import clipping
from stepfuse.backends.cache import load_module
from stepfuse.backends.gpu import helpers
from stepfuse.backends.gpu.runner import DENSE_THREADS
from stepfuse.backends.gpu.source import gpu_source
from stepfuse.graph.hyperparameters import Kind
from stepfuse.plan.recipe import Route
from stepfuse.rewrites import Form

from catalogue import BY_NAME, CASES
from harness import make_params, sparse_rows

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
POINTERS = {"numbers": "*fp64", "work": "*fp64", "partials": "*fp64", "owners": "*i32"}
CONSTANTS = {"COLUMNS": 64, "TABLE_WIDTH": 16, "WORK_WIDTH": 4, "FIRST": 0, "SUMS": 2}
ALL_OPTIONS = {"max_grad_norm": 1.0, "ema_decay": 0.9, "fused": True}


def programs_of(case, dtype=torch.float32, sparse=False, shape=(4, 64), **options):
    (param,) = make_params([shape], dtype)
    optimizer = case.make([param], **options)
    optimizer._runtime.engine.read_groups(optimizer.param_groups)
    optimizer._runtime.engine._scaled = "fused" in options
    grad = sparse_rows(param, [0]) if sparse else None
    recipe = optimizer._runtime.engine.recipe(0, param, grad, {}, optimizer._runtime.engine.settings_per_param()[0])
    yield recipe.update.main, recipe.route is Route.SPARSE
    yield from ((program, False) for program in (recipe.update.seed, recipe.update.follow) if program)


def every_program():
    adamw = BY_NAME["AdamW"]
    for case in CASES:
        yield from programs_of(case)
    yield from programs_of(BY_NAME["SparseAdam"], sparse=True)
    yield from programs_of(BY_NAME["NAdam"], torch.float64, decay=max)
    yield from programs_of(BY_NAME["Adafactor"], shape=(64,))
    yield from programs_of(adamw, torch.bfloat16, **ALL_OPTIONS)
    yield from programs_of(adamw, torch.float16, master_bits=16)
    yield from programs_of(adamw, torch.bfloat16, state_dtype=torch.int8, master_bits=24)
    yield from programs_of(adamw, torch.bfloat16, sparse=True, state_dtype=torch.int8, **ALL_OPTIONS)
    choices = (("max_norm", Kind.POSITIVE), ("error_if_nonfinite", True))
    for sparse in (False, True):
        yield (
            clipping._build(
                choices, Form(torch.float32, torch.float32, torch.float32, True, True, False, None), sparse
            ).main,
            sparse,
        )


def compiled(kernel, target, warps):
    signature = {name: "constexpr" if name in CONSTANTS else POINTERS.get(name, "*i64") for name in kernel.arg_names}
    constants = {name: CONSTANTS[name] for name in kernel.arg_names if name in CONSTANTS}
    result = triton.compile(
        ASTSource(kernel, signature, constants), target=target, options={"num_warps": warps, "enable_fp_fusion": True}
    )
    assert result.asm["cubin" if target.backend == "cuda" else "hsaco"]
    return result.asm["ptx" if target.backend == "cuda" else "amdgcn"]


def main(target_name):
    target, count = TARGETS[target_name], 0
    fixed = load_module(helpers.SOURCE)
    for kernel in (fixed.add_partials, fixed.make_keys):
        compiled(kernel, target, 4)
    wide = r"{}\.global[\w.:]*\.(v4\.[bf]32|v2\.[bf]64)" if target.backend == "cuda" else r"global_{}_dwordx4"
    load, store = ("ld", "st") if target.backend == "cuda" else ("load", "store")
    for program, sparse in dict.fromkeys(every_program()):
        module = load_module(gpu_source(program, sparse))
        for index, stage in enumerate(program.stages):
            compiled(getattr(module, f"prologue{index}"), target, 1)
            code = compiled(
                getattr(module, f"sweep{index}"), target, 1 if sparse else DENSE_THREADS // target.warp_size
            )
            count += 2
            assert not re.search(r"(sqrt|div)\.(approx|full)", code), module.__file__
            if not sparse and (stage.sums or stage.sweep_stores):
                assert re.search(wide.format(load), code), module.__file__
                assert not stage.sweep_stores or re.search(wide.format(store), code), module.__file__
    print(count)
