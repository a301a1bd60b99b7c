"""A Triton that cannot work is found out before a step, with its cause and its cure."""

import pytest

from harness import run_python

# torch is told that there is a GPU, so Triton's real driver starts, and gets as far as the machine lets it.
ASK = """
    import sys, sysconfig, torch
    from stepfuse.backends.gpu.runner import GpuRunner
    torch.cuda.is_available, torch.cuda.get_device_capability = lambda: True, lambda _: (9, 0)
    device = torch.device("cpu")
    exec(sys.argv[1])
    first, second = (GpuRunner.obstacle(device, {torch.float32}) for _ in range(2))
    assert first is second
    print(first)
"""
NO_LIBCUDA = "import subprocess; subprocess.check_output = lambda *_, **__: b''"
NO_HEADERS = "sysconfig.get_paths = lambda *_, **__: {'include': 'missing'}"


@pytest.mark.triton
@pytest.mark.parametrize(
    ("setup", "env", "cause", "cure"),
    [
        ("sys.modules['triton'] = None", {}, "Triton is not installed", "install"),
        ("sys.modules['triton._C.libtriton'] = None", {}, "Triton cannot be imported", "reinstall"),
        ("torch.cuda.get_device_capability = lambda _: (6, 1)", {}, "capability 6.1", "7.0 or later"),
        ("", {"TRITON_CACHE_DIR": f"{__file__}/cache"}, "cannot write its cache", "TRITON_CACHE_DIR"),
        ("", {"PATH": ""}, "no C compiler", "set CC"),
        ("", {"CC": "missing-compiler"}, "no C compiler", "set CC"),
        (NO_HEADERS, {}, "no Python.h", "python3-dev"),
        (NO_LIBCUDA, {"TRITON_LIBCUDA_PATH": "", "LD_LIBRARY_PATH": ""}, "no libcuda", "TRITON_LIBCUDA_PATH"),
    ],
    ids=["missing", "broken", "old GPU", "cache", "no compiler", "wrong compiler", "headers", "libcuda"],
)
def test_an_obstacle_names_its_cause_and_cure(setup, env, cause, cure, tmp_path, monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    usual = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path), "TRITON_LIBCUDA_PATH": str(tmp_path)}
    text = run_python(ASK, setup, **usual | env)
    assert cause in text and cure in text
