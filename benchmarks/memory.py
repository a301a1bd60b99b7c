"""Resident memory on Linux: the peak with and without step_in_backward(), and growth over 10,000 steps."""

import multiprocessing
import os
import re
from pathlib import Path

import torch

import stepfuse

LAYERS, WIDTH = 48, 1024


def resident(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def peak(in_backward):
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
    optimizer = stepfuse.AdamW(model.parameters())
    optimizer.preinitialize()
    if in_backward:
        optimizer.step_in_backward()
    for _ in range(3):
        model(torch.randn(16, WIDTH)).square().sum().backward()
        if not in_backward:
            optimizer.step()
            optimizer.zero_grad()
    return resident("VmHWM")


def growth():
    """Missing and sparse gradients and a moving rate, so that every cache has its chance to grow."""
    params = [torch.nn.Parameter(torch.randn(64, 64)) for _ in range(40)]
    optimizer = stepfuse.AdamW(params, max_grad_norm=1.0, ema_decay=0.99)
    for step in range(11_000):
        if step == 1000:
            start = resident("VmRSS")
        for param in params:
            param.grad = torch.randn_like(param) if torch.rand(()) < 0.5 else None
        params[0].grad = torch.randn(64, 64).mul(torch.rand(64, 1) < 0.3).to_sparse(1)
        optimizer.param_groups[0]["lr"] *= 0.9999
        optimizer.step()
    return resident("VmRSS") - start


def main():
    # Large blocks go back to the system when freed, so that the peak is that of live memory.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(1 << 20)
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        usual, fused = (pool.apply(peak, [flag]) for flag in (False, True))
        gradients = LAYERS * (WIDTH + 1) * WIDTH * 4
        print(f"peak {usual / 1e6:.0f} MB, and {fused / 1e6:.0f} MB with step_in_backward()")
        print(f"saved: {(usual - fused) / gradients:.0%} of the gradients' {gradients / 1e6:.0f} MB")
        print(f"growth over 10,000 steps: {pool.apply(growth) / 1e6:.2f} MB")


if __name__ == "__main__":
    main()
