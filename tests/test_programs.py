"""The docs' code, the examples, the benchmark command and the built package."""

import json
import re
import runpy
import socket
import subprocess
import sys
import zipfile
from functools import partial

import pytest
import torch

import stepfuse
from stepfuse.bench import harness as bench

from harness import ROOT, run_python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE = re.compile(r"^```python\n(.*?)^```", re.S | re.M)
RUN = "import runpy, sys; sys.argv.pop(0); runpy.run_{}(sys.argv[0], run_name='__main__')"


@pytest.mark.parametrize("page", [page for page in PAGES if CODE.search(page.read_text())], ids=lambda page: page.name)
@pytest.mark.filterwarnings("ignore")
def test_the_code_of_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "page.py").write_text("\n".join(CODE.findall(page.read_text())))
    assert "stepfuse" in runpy.run_path("page.py", run_name="__main__")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_demos_tasks_learn():
    demo = runpy.run_path(str(ROOT / "examples" / "demo.py"))
    assert float(demo["digits"](stepfuse.NAdam, epochs=5)[0].split("%")[0]) > 90
    lars = {"lr": 1.0, "momentum": 0.9, "trust_coefficient": 0.02}
    ours, theirs = (demo["digits"](partial(cls, **lars), 20, None, 5)[0] for cls in (stepfuse.LARS, demo["TorchLARS"]))
    assert ours == theirs
    assert float(demo["skip_gram"](partial(stepfuse.SparseAdam, lr=1e-2), steps=100)[0].split()[1]) < 3.5


def test_fine_tuning_lowers_the_loss_as_torch_does():
    output = run_python(
        RUN.format("path"),
        ROOT / "examples" / "finetune.py",
        ROOT / "docs" / "architecture.md",
        "--steps=3",
        "--length=32",
    )
    (before, ours), (_, theirs) = (map(float, pair) for pair in re.findall(r"([\d.]+) -> ([\d.]+)", output))
    assert ours == pytest.approx(theirs, abs=2e-3) and ours < before


def test_the_torchrun_example_resumes_on_fewer_ranks(tmp_path):
    for ranks, steps in ((2, 10), (1, 20)):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        launch = [
            "torch.distributed.run",
            f"--nproc-per-node={ranks}",
            "--master-addr=127.0.0.1",
            f"--master-port={port}",
        ]
        output = run_python(
            RUN.format("module"),
            *launch,
            ROOT / "examples" / "sharded.py",
            tmp_path,
            "--steps=10",
            GLOO_SOCKET_IFNAME="lo",
            CUDA_VISIBLE_DEVICES="",
        )
        assert f"step {steps}:" in output


def test_the_bench_command():
    command = RUN.format("module"), "stepfuse", "bench", "--only", "NAdam, MLP"
    report = json.loads(run_python(*command, "--json"))
    (result,) = report["results"]
    assert {"stepfuse", "torch loop", "torch foreach"} <= result["milliseconds"].keys()
    assert report["machine"]["torch"] == torch.__version__
    assert re.search(r"\| NAdam +\| MLP +\|.*x +\|", run_python(*command))


def test_a_peer_that_skips_the_work_does_not_count():
    entrants = {
        bench.OURS: lambda params: stepfuse.SGD(params).step,
        "honest": lambda params: torch.optim.SGD(params).step,
        "idle": lambda _: lambda: None,
    }
    result = bench.run(bench.Race("SGD", "one vector", [(100,)], entrants), "cpu")
    assert (result.best_peer, result.disqualified) == ("honest", ["idle"])


def test_the_wheel_trains_outside_the_checkout(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    assert (tmp_path / "site" / "stepfuse" / "py.typed").exists()
    code = CODE.search(PAGES[0].read_text())[1] + "\nprint(stepfuse.__file__, optimizer.explain())"
    output = run_python(code, PYTHONPATH=str(tmp_path / "site"))
    assert str(tmp_path / "site") in output and "cpu, fused" in output
