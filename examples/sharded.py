"""Train under FSDP2 with clipping, and resume from a distributed checkpoint on any number of ranks.

torchrun --nproc-per-node 2 examples/sharded.py CHECKPOINT_FOLDER
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from sklearn.datasets import load_digits
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import stepfuse


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--steps", type=int, default=50)
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    rank, size = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    fully_shard(model, mesh=init_device_mesh(device, (size,)))
    optimizer = stepfuse.LAMB(model.parameters(), lr=2e-2, max_grad_norm=1.0)
    optimizer.preinitialize()  # or get_state_dict would take a step to create the state

    def everything():
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    if (options.checkpoint / ".metadata").exists():
        dcp.load(saved := everything(), checkpoint_id=options.checkpoint)
        set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])

    images, labels = (torch.as_tensor(each[rank::size], device=device) for each in load_digits(return_X_y=True))
    for _ in range(options.steps):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images.float() / 16), labels)
        loss.backward()
        optimizer.step()
    dcp.save(everything(), checkpoint_id=options.checkpoint)
    if rank == 0:
        step = int(optimizer.state[model[0].weight]["step"])
        print(f"step {step}: loss {loss.item():.3f}, gradient norm {optimizer.grad_norm.item():.3f}", flush=True)
    dist.destroy_process_group()
    # The mesh keeps gloo's threads alive, and one that frees a tensor while Python shuts down aborts the process.
    os._exit(0)


if __name__ == "__main__":
    main()
