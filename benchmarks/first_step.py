"""The time of a process's first step, with a cold and a warm kernel cache and no C compiler on the PATH."""

import os
import subprocess
import sys
import tempfile

PROGRAM = """
import sys, time, torch, stepfuse
from stepfuse.bench.models import MODELS
from stepfuse.bench.races import RULES

name, model = sys.argv[1:]
params = [torch.nn.Parameter(torch.randn(shape)) for shape in MODELS[model]]
for param in params:
    param.grad = torch.randn_like(param).to_sparse(1) if name == "SparseAdam" else torch.randn_like(param)
optimizer = getattr(stepfuse, name)(params, **RULES.get(name, [{}])[0])
start = time.perf_counter()
optimizer.step()
print(f"{time.perf_counter() - start:.2f}")
"""


def main():
    for name in ("Adadelta", "NAdam", "LARS", "SparseAdam"):
        for model in ("MLP", "ResNet-50", "10,000 tiny tensors"):
            with tempfile.TemporaryDirectory() as cache:
                environment = os.environ | {"STEPFUSE_CACHE_DIR": cache, "PATH": ""}
                command = [sys.executable, "-c", PROGRAM, name, model]
                cold, warm = (subprocess.check_output(command, env=environment, text=True).strip() for _ in range(2))
            print(f"{name}, {model}: cold {cold} s, warm {warm} s", flush=True)


if __name__ == "__main__":
    main()
