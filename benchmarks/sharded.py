"""Steps on DTensors, beside torch's: torchrun --nproc-per-node 2 benchmarks/sharded.py"""

import statistics
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from stepfuse.bench.harness import OURS, Entrant, dense_gradients
from stepfuse.bench.models import MODELS
from stepfuse.bench.races import contenders


def main():
    dist.init_process_group("gloo")
    shard = partial(
        distribute_tensor, device_mesh=init_device_mesh("cpu", (dist.get_world_size(),)), placements=[Shard(0)]
    )
    for model in ("LoRA", "ResNet-50"):
        weights = [torch.randn(shape) for shape in MODELS[model]]
        gradient_sets = [list(map(shard, dense_gradients(weights))) for _ in range(2)]
        for name in ("NAdam", "AdamW"):
            entrants = {
                key: Entrant(each, list(map(shard, weights)), gradient_sets, overwrites=False)
                for key, each in contenders(name).items()
            }
            # Every rank takes the same number of steps, at the same time.
            for _ in range(15):
                for entrant in entrants.values():
                    dist.barrier()
                    entrant.times += [entrant.time_one_step() for _ in range(2)]
            medians = {key: 1e3 * statistics.median(entrant.times) for key, entrant in entrants.items()}
            ours = medians.pop(OURS)
            best = min(medians, key=medians.get)
            if dist.get_rank() == 0:
                print(f"{name}, {model}: {ours:.2f} ms, {best} {medians[best]:.2f} ms, {medians[best] / ours:.2f}x")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
