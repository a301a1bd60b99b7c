import importlib.util
import os
import sys
import tempfile

import pytest
import torch

# Triton reads this when it is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
# Workers and subprocesses inherit it, so a run compiles each kernel once and leaves nothing behind.
_cache = tempfile.TemporaryDirectory(prefix="stepfuse-tests-")
os.environ.setdefault("STEPFUSE_CACHE_DIR", _cache.name)
# Test workers share the cores, and spinning threads would starve each other.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

from stepfuse.backends import choice  # noqa: E402
from stepfuse.backends.eager import EagerRunner  # noqa: E402
from stepfuse.backends.gpu.runner import GpuRunner  # noqa: E402
from stepfuse.optimizers import newton_schulz  # noqa: E402
from stepfuse.plan import borrowed  # noqa: E402

pytest.register_assert_rewrite("harness")

BACKENDS = [
    "cpu",
    "eager",
    pytest.param("triton", marks=pytest.mark.triton),
    pytest.param("gpu", marks=pytest.mark.gpu),
]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("triton") and torch.cuda.is_available():
        pytest.skip("the gpu tests run these kernels for real")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def use_backend(monkeypatch):
    """Send CPU tensors to a back end by name, and return the device to test on."""
    original = choice.backend_for

    def use(name):
        forced = {"eager": (EagerRunner, "a test asked for it"), "triton": (GpuRunner, None)}.get(name)
        monkeypatch.setattr(choice, "backend_for", (lambda *_: forced) if forced else original)
        borrowed._planners.clear()
        return "cuda" if name == "gpu" else "cpu"

    return use


@pytest.fixture(params=BACKENDS)
def device(request, use_backend):
    """Runs a test on every back end."""
    return use_backend(request.param)


@pytest.fixture(autouse=True)
def _exact_products(request, monkeypatch):
    """Muon multiplies in bfloat16 where that is faster, which would hide all other errors behind its own."""
    if "native_products" not in request.fixturenames:
        monkeypatch.setattr(newton_schulz, "product_dtype", lambda stack: stack.dtype)


@pytest.fixture
def native_products():
    """Leaves Muon's precision as users get it."""


@pytest.fixture(scope="module")
def timm_optim():
    """`timm.optim` alone. The package's own start-up imports its models, and they need torchvision."""
    package, models = (importlib.util.module_from_spec(importlib.util.find_spec("timm")) for _ in range(2))
    models.group_parameters = None  # only layer-wise decay calls it
    sys.modules.update({"timm": package, "timm.models": models})
    yield importlib.import_module("timm.optim")
    for name in [name for name in sys.modules if name.partition(".")[0] == "timm"]:
        del sys.modules[name]
