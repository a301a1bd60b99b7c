"""A Triton that cannot work is found out before a step, with its cause and its cure."""

import sys

import pytest
import torch

from stepfuse.backends.gpu.obstacles import triton_obstacle

from harness import run_python

# torch is told that there is a GPU, so Triton's real driver starts, and gets as far as the machine lets it.
ASK = """
    import sys, sysconfig, torch
    from stepfuse.backends.gpu.runner import GpuRunner
    torch.cuda.is_available, torch.cuda.get_device_capability = lambda: True, lambda _: (9, 0)
    device = 'cpu'
    exec(sys.argv[1])
    first, second = (GpuRunner.obstacle(torch.device(device), {torch.float32}) for _ in range(2))
    assert first is second
    print(first)
"""
NO_LIBCUDA = "import subprocess; subprocess.check_output = lambda *_, **__: b''"
NO_HEADERS = "sysconfig.get_paths = lambda *_, **__: {'include': 'missing'}"


@pytest.mark.triton
@pytest.mark.parametrize(
    ("setup", "env", "cause", "cure"),
    [
        ("device = 'cuda'", {"TRITON_INTERPRET": "1"}, "interpreter is on", "unset"),
        ("", {"PATH": ""}, "no C compiler", "set CC"),
        ("", {"CC": "missing-compiler"}, "no C compiler", "set CC"),
        (NO_HEADERS, {}, "no Python.h", "python3-dev"),
        (NO_LIBCUDA, {"TRITON_LIBCUDA_PATH": "", "LD_LIBRARY_PATH": ""}, "no libcuda", "TRITON_LIBCUDA_PATH"),
    ],
    ids=["interpreter", "no compiler", "wrong compiler", "headers", "libcuda"],
)
def test_a_driver_that_cannot_start(setup, env, cause, cure, tmp_path, monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    usual = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path), "TRITON_LIBCUDA_PATH": str(tmp_path)}
    text = run_python(ASK, setup, **usual | env)
    assert cause in text and cure in text


@pytest.mark.triton
def test_obstacles_ahead_of_the_driver(monkeypatch):
    """Each one hides those before it."""

    def obstacle():
        return triton_obstacle.__wrapped__(torch.device("cpu"))

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    assert obstacle() is None
    monkeypatch.setenv("TRITON_CACHE_DIR", f"{__file__}/cache")
    assert "cannot write its cache" in obstacle() and "set TRITON_CACHE_DIR" in obstacle()
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (6, 1))
    assert "capability 6.1; use one of 7.0" in obstacle()
    monkeypatch.setitem(sys.modules, "stepfuse.backends.gpu.library", None)
    assert "Triton cannot be imported (ModuleNotFoundError" in obstacle() and "reinstall" in obstacle()
    monkeypatch.setitem(sys.modules, "triton", None)
    assert obstacle().startswith("Triton is not installed; install")
