"""`python -m stepfuse check`."""

import argparse
import subprocess
import sys

import pytest
import torch

import stepfuse
from stepfuse import check
from stepfuse.backends.eager import multitensor

from catalogue import CASES
from harness import ROOT


def run_check(*argv):
    return check.main(argparse.ArgumentParser(), argv)


@pytest.fixture(autouse=True)
def _without_kernels(monkeypatch):
    monkeypatch.setenv("STEPFUSE_KERNELS", "0")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    some = [each for each in check.trials() if each.optimizer in ("Adagrad", "SGD") or each.dtype is torch.float16]
    monkeypatch.setattr(check, "trials", lambda: some)


def test_the_command_passes_and_names_every_optimizer(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "src"))
    command = [sys.executable, "-m", "stepfuse", "check", "--device", "cpu"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert f"stepfuse {stepfuse.__version__}, torch {torch.__version__}" in output
    assert "the eager back end, since STEPFUSE_KERNELS=0 is set" in output
    assert all(f" {case.name}, float32" in output for case in CASES)
    assert output.splitlines()[-1].startswith("Passed")


def test_a_device_that_computes_wrongly_fails(monkeypatch, capsys):
    """Its float32 steps are a thousandth too long."""
    step = stepfuse.Adagrad.step

    def inexact(optimizer):
        (group,) = optimizer.param_groups
        group["lr"] = 0.01001 if group["params"][0].dtype is torch.float32 else 0.01
        step(optimizer)

    monkeypatch.setattr(stepfuse.Adagrad, "step", inexact)
    assert run_check("--device", "cpu") == 1
    failures = [line for line in capsys.readouterr().out.splitlines() if line.startswith("FAILED")]
    assert len(failures) == 2
    assert "Adagrad" in failures[0] and failures[1].startswith("FAILED: 1 of 3")


def test_a_missing_operation_fails_its_trials_and_no_others(monkeypatch, capsys):
    def missing(*_):
        raise NotImplementedError("no bit operations here")

    monkeypatch.setattr(multitensor, "Packer", missing)
    assert run_check("--device", "cpu") == 1
    lines = capsys.readouterr().out.splitlines()
    assert ["no bit operations here" in line for line in lines if ", float" in line] == [False, False, True]


@pytest.mark.parametrize("device", ["nonsense", "meta"])
def test_an_unusable_device_is_a_usage_error(device, capsys):
    with pytest.raises(SystemExit, match="2"):
        run_check("--device", device)
    assert f"torch cannot compute on {device!r}" in capsys.readouterr().err
