"""What each rank runs. Every check compares with the same training in one process."""

import copy
import os
import sys
import warnings
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import stepfuse
from stepfuse.optimizers import newton_schulz

from catalogue import BY_NAME, CASES
from harness import assert_identical, assert_near, clones, make_params, params_of, random_grads, snapshot, step

FORMATS = {
    "float32": (torch.float32, {}),
    "bfloat16": (torch.bfloat16, {}),
    "float16": (torch.float16, {}),
    "int8-24": (torch.bfloat16, {"state_dtype": torch.int8, "master_bits": 24}),
    "int8-16": (torch.bfloat16, {"state_dtype": torch.int8, "master_bits": 16}),
}


def whole(tree):
    return torch.utils._pytree.tree_map_only(DTensor, lambda tensor: tensor.full_tensor(), tree)


def mesh_of(*shape):
    return init_device_mesh("cpu", shape or (dist.get_world_size(),), mesh_dim_names=("a", "b")[: len(shape) or 1])


def mlp(dtype=torch.float32, bias=True):
    """The head has one row, so all shards of it but one are empty."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(40, 36, bias), nn.Tanh(), nn.Linear(36, 7, bias), nn.Linear(7, 1, bias)).to(dtype)


def train(model, optimizer, steps=3):
    """Every rank has the same batch, so the mean gradient is one process's."""
    torch.manual_seed(1)
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(8, 40, dtype=next(model.parameters()).dtype)).square().sum().backward()
        optimizer.step()


def assert_same_training(case, prepare, **options):
    plain, sharded = (mlp(torch.float64, bias=case.name != "Muon") for _ in range(2))
    prepare(sharded)
    a, b = (case.make(model.parameters(), **options) for model in (plain, sharded))
    train(plain, a)
    train(sharded, b)
    torch.testing.assert_close(
        whole(snapshot(b)), snapshot(a), rtol=1e-9, atol=1e-11, msg=lambda text: f"{case.name}: {text}"
    )
    torch.testing.assert_close(b.grad_norm, a.grad_norm)
    assert "eager" not in b.explain()


def fsdp():
    for case in CASES:
        assert_same_training(case, lambda model: fully_shard(model, mesh=mesh_of()))
    for name in ("LARS", "LAMB", "AdamW", "Muon", "Adafactor"):
        assert_same_training(
            BY_NAME[name], lambda model: fully_shard(model, mesh=mesh_of()), max_grad_norm=0.5, ema_decay=0.9
        )
    assert_same_training(
        BY_NAME["Prodigy"], lambda model: fully_shard(model, mesh=mesh_of()), max_grad_norm=0.5, caution=True
    )


def soap_and_stacked_muon():
    """Three matrices of a shape are more than two ranks share evenly, and one is too few."""
    shapes = [(6, 6)] * 3 + [(5, 4, 3), (1, 1)]
    for cls, settings in ((stepfuse.SOAP, {"precondition_frequency": 2}), (stepfuse.Muon, {"stacked": True})):
        plain = make_params(shapes, torch.float64)
        single, sharded = (cls(each, **settings) for each in (plain, sharded_params(plain)))
        for _ in range(5):
            step_sharded(sharded, step(single))
            sharded.load_state_dict(sharded.state_dict())
        torch.testing.assert_close(whole(snapshot(sharded)), snapshot(single))


def modes_and_totals_among_ranks():
    """ZeRO divides the tensors, and FSDP each of them."""
    for name in ("Prodigy", "AdamWScheduleFree"):
        case, params = BY_NAME[name], make_params([(5, 4), (3, 2), (6,)])
        single, sharded = case.make(params), case.make(sharded_params(params))
        zero = ZeroRedundancyOptimizer(clones(params), case.cls, **case.settings)
        for _ in range(4):
            grads = step(zero, step(single))
            step_sharded(sharded, grads)
        for mode in ("eval", "train"):
            for optimizer in (single, sharded, zero.optim) if name != "Prodigy" else ():
                getattr(optimizer, mode)()
            torch.testing.assert_close([params_of(zero), whole(params_of(sharded))], [params] * 2)
        for key in case.cls.rule.group_state:
            values = [float(each.param_groups[0][key]) for each in (single, sharded, zero)]
            assert values[1:] == pytest.approx(values[:1] * 2, rel=1e-4), key


def split_layers(model, mesh):
    parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def tensor_parallel():
    for name in ("NAdam", "LARS", "Muon", "Adafactor", "CAME", "Prodigy", "RowwiseAdagrad"):
        assert_same_training(BY_NAME[name], lambda model: split_layers(model, mesh_of()), max_grad_norm=0.5)


def two_dimensional():
    mesh = mesh_of(2, 2)

    def both(model):
        split_layers(model, mesh["b"])
        fully_shard(model, mesh=mesh["a"])

    for name in ("LARS", "Muon", "Adafactor"):
        assert_same_training(BY_NAME[name], lambda model: fully_shard(model, mesh=mesh), max_grad_norm=0.5)
        assert_same_training(BY_NAME[name], both, max_grad_norm=0.5)


def sharded_params(params, placement=None):
    mesh = mesh_of()
    return [nn.Parameter(distribute_tensor(param.detach(), mesh, [placement or Shard(0)])) for param in params]


def step_sharded(optimizer, grads):
    params = params_of(optimizer)
    step(
        optimizer,
        [
            distribute_tensor(grad, p.device_mesh, p.placements, src_data_rank=None)
            for p, grad in zip(params, grads, strict=True)
        ],
    )


def partial_gradients():
    params = make_params([(4, 3)])
    copies = sharded_params(params, Replicate())
    (grad,) = step(BY_NAME["LARS"].make(params))
    step(
        BY_NAME["LARS"].make(copies),
        [DTensor.from_local(grad / dist.get_world_size(), copies[0].device_mesh, [Partial()])],
    )
    assert_near(copies[0].to_local(), params[0], 1e-6)


def collectives_and_skips():
    counts = []
    for tensors in (3, 30):
        plain = make_params([(5, 4)] * tensors)
        optimizer = stepfuse.LAMB(sharded_params(plain), max_grad_norm=1.0)
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
            step_sharded(optimizer, random_grads(plain))
        counts.append(all_reduce.call_count)
    assert counts == [2, 2]

    before, grads = whole(snapshot(optimizer)), random_grads(plain)
    grads[1][-1, 0] = torch.inf  # only the last rank sees it
    step_sharded(optimizer, grads)
    assert optimizer.skipped_steps == 1
    assert_identical(whole(snapshot(optimizer)), before)


def muon_shares_the_work():
    plain, seen = make_params([(8, 6)] * 4), []
    with mock.patch.object(newton_schulz, "product_dtype", lambda stack: seen.append(len(stack)) or stack.dtype):
        step_sharded(stepfuse.Muon(sharded_params(plain)), random_grads(plain))
    assert seen == [4 // dist.get_world_size()]


def clip_grad_norm():
    plain, sharded = mlp(), fully_shard(mlp(), mesh=mesh_of())
    for norm_type in (2, torch.inf):
        for model in (plain, sharded):
            model.zero_grad()
            model(torch.ones(2, 40)).sum().backward()
        expected = torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.1, norm_type)
        params = list(sharded.parameters())
        torch.testing.assert_close(stepfuse.clip_grad_norm_(params, 0.1, norm_type).full_tensor(), expected)
        torch.testing.assert_close(whole([p.grad for p in params]), [p.grad for p in plain.parameters()])


def step_in_backward():
    with pytest.raises(RuntimeError, match="only on sharded parameters"):
        stepfuse.Adam(mlp().parameters()).step_in_backward()
    plain, sharded = mlp(), fully_shard(mlp(), mesh=mesh_of())
    a, b = (BY_NAME["LARS"].make(model.parameters(), ema_decay=0.5) for model in (plain, sharded))
    with b.step_in_backward():
        for _ in range(2):
            a.zero_grad()
            for model in (plain, sharded):
                model(torch.ones(2, 40)).sum().backward()
            a.step()
    torch.testing.assert_close(whole(snapshot(b)), snapshot(a))
    torch.testing.assert_close(whole(dict(b.ema_state_dict(sharded))), dict(a.ema_state_dict(plain)))
    with a.ema_weights(), b.ema_weights(), torch.no_grad():
        torch.testing.assert_close(sharded(torch.ones(40)), plain(torch.ones(40)))
        sharded.reshard()


def ddp_replicas_stay_identical():
    for dtype, options in (FORMATS["float32"], FORMATS["int8-16"]):
        # gloo adds sparse gradients only in float32.
        table, head = nn.Embedding(20, 64, sparse=True), nn.Linear(64, 3).to(dtype)
        head.register_forward_pre_hook(lambda module, inputs: inputs[0].to(module.weight.dtype))
        model = DistributedDataParallel(nn.Sequential(table, head))
        optimizer = stepfuse.AdamW(model.parameters(), max_grad_norm=1.0, **options)
        torch.manual_seed(dist.get_rank())
        torch.set_num_threads(1 + dist.get_rank())
        for _ in range(5):
            optimizer.zero_grad()
            model(torch.randint(20, (30,))).float().square().sum().backward()
            optimizer.step()
        replicas = [None] * dist.get_world_size()
        dist.all_gather_object(replicas, snapshot(optimizer))
        assert_identical(replicas[0], replicas[-1])
    torch.set_num_threads(1)


def ddp_averages_pooled_gradients():
    ids, models = torch.randint(20, (dist.get_world_size(), 2, 4, 3)), [stepfuse.nn.EmbeddingBags([(20, 8), (20, 5)])]
    models.append(DistributedDataParallel(copy.deepcopy(models[0])))
    for model, shares in zip(models, (ids, ids[dist.get_rank()][None]), strict=True):
        optimizer = stepfuse.RowwiseAdagrad(model.parameters(), lr=0.1, eps=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            sum(model(share).sin().sum() / len(shares) for share in shares).backward()
            optimizer.step()
    torch.testing.assert_close(*(list(model.parameters()) for model in models))


def zero_redundancy():
    for name, options in (("NAdam", {}), ("LARS", {"max_grad_norm": 0.5}), ("Adagrad", {"max_grad_norm": 0.5})):
        case, plain, split = BY_NAME[name], mlp(), mlp()
        a = case.make(plain.parameters(), **options)
        b = ZeroRedundancyOptimizer(split.parameters(), case.cls, **case.settings, **options)
        for _ in range(2):
            train(plain, a)
            train(split, b)
            b.consolidate_state_dict()
            saved = [b.state_dict() if dist.get_rank() == 0 else None]
            dist.broadcast_object_list(saved)
            b = ZeroRedundancyOptimizer(split.parameters(), case.cls, **case.settings, **options)
            b.load_state_dict(saved[0])
        torch.testing.assert_close(list(split.parameters()), list(plain.parameters()))
    # One parameter leaves the other ranks with none, and they still join the norm.
    (param,) = make_params([(4,)])
    lone = ZeroRedundancyOptimizer([param], stepfuse.SGD, max_grad_norm=1.0)
    step(lone, [torch.ones(4)])
    assert lone.optim.grad_norm == 2
    with pytest.raises(ValueError, match="ema_decay cannot work under ZeroRedundancyOptimizer"):
        ZeroRedundancyOptimizer(mlp().parameters(), stepfuse.Adam, ema_decay=0.9)


def process_group():
    """Each rank has plain tensors of its own, beside shards over all ranks or over its pipeline stage."""
    rank, size = dist.get_rank(), dist.get_world_size()
    layouts = [(mesh_of(), dist.group.WORLD, 0, 1)]
    if size == 4:
        both = mesh_of(2, 2)
        layouts.append((both["b"], dist.group.WORLD, rank // 2, 2))
    for mesh, group, stage, stages in layouts:
        shared, own = make_params([(5, 4)] * stages), make_params([(3,)] * size)
        mine = [nn.Parameter(distribute_tensor(shared[stage].detach(), mesh, [Shard(0)])), *clones([own[rank]])]
        single = stepfuse.AdamW([*shared, *own], max_grad_norm=0.5, eps=0.1)
        split = stepfuse.AdamW(mine, max_grad_norm=0.5, eps=0.1, process_group=group)
        for idle in (None, 0):
            grads = random_grads([*shared, *own])
            if idle is not None:
                grads[stages + idle] = None
            step(single, grads)
            step(split, [distribute_tensor(grads[stage], mesh, [Shard(0)]), grads[stages + rank]])
            torch.testing.assert_close(split.grad_norm, single.grad_norm)
        torch.testing.assert_close(whole(mine), [shared[stage], own[rank]])


def gradients_that_differ_by_rank():
    plain = make_params([(4, 3), (6, 2)])
    optimizer, grads = stepfuse.LAMB(params := sharded_params(plain), max_grad_norm=1.0), random_grads(plain)
    shards = [
        distribute_tensor(grad, param.device_mesh, param.placements) for param, grad in zip(params, grads, strict=True)
    ]
    step(optimizer, [None, None] if dist.get_rank() else shards)
    torch.testing.assert_close(optimizer.grad_norm, torch.cat([grads[0][:2].flatten(), grads[1][:3].flatten()]).norm())


def fresh_state_dicts():
    for case in CASES:
        model = fully_shard(mlp(bias=case.name != "Muon"), mesh=mesh_of())
        assert len(get_optimizer_state_dict(model, case.make(model.parameters()))["state"]) == len(
            list(model.parameters())
        )
        optimizer = case.make(model.parameters(), ema_decay=0.9)
        optimizer.preinitialize()
        before = whole(snapshot(optimizer))
        get_optimizer_state_dict(model, optimizer)
        assert_identical(whole(snapshot(optimizer)), before)


def checkpointed_runs():
    for name, (dtype, options) in FORMATS.items():
        yield name, dtype, lambda params, options=options: stepfuse.AdamW(params, ema_decay=0.9, **options)
    yield "Adafactor", torch.float32, stepfuse.Adafactor
    yield "SparseAdam", torch.float32, stepfuse.SparseAdam
    yield "torch", torch.float32, stepfuse.NAdam


def save(folder):
    for name, dtype, make in checkpointed_runs():
        model = fully_shard(mlp(dtype), mesh=mesh_of())
        optimizer = (torch.optim.NAdam if name == "torch" else make)(model.parameters())
        train(model, optimizer)
        weights, state = get_state_dict(model, optimizer)
        dcp.save({"model": weights, "optimizer": state}, checkpoint_id=folder / name)
        saved = whole(snapshot(optimizer))
        train(model, optimizer, steps=1)
        after = whole(snapshot(optimizer))
        if dist.get_rank() == 0:
            torch.save((saved, after[0]), folder / f"{name}.pt")


def resume(folder):
    for name, dtype, make in checkpointed_runs():
        model = mlp(dtype) if dist.get_world_size() == 1 else fully_shard(mlp(dtype), mesh=mesh_of())
        optimizer = make(model.parameters())
        loaded = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        dcp.load(loaded, checkpoint_id=folder / name)
        set_state_dict(model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])
        saved, weights_after = torch.load(folder / f"{name}.pt")
        assert_identical(whole(snapshot(optimizer)), saved)
        train(model, optimizer, steps=1)
        for param, expected in zip(model.parameters(), weights_after, strict=True):
            assert_near(whole(param), expected, 2 * torch.finfo(dtype).eps)


def torch_checkpoint_with_our_options(folder):
    model = fully_shard(mlp(torch.bfloat16), mesh=mesh_of())
    optimizer = stepfuse.NAdam(model.parameters(), ema_decay=0.5)
    optimizer.preinitialize()
    loaded = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.load(loaded, checkpoint_id=folder / "torch", planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    set_state_dict(model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])
    (_, saved), _ = torch.load(folder / "torch.pt")
    assert_identical(whole(snapshot(optimizer))[1][0]["exp_avg"], saved[0]["exp_avg"].bfloat16())
    train(model, optimizer, steps=1)
    assert [(state["step"], state["ema_step"]) for state in optimizer.state.values()] == [(4, 1)] * 6


def full_state_into_shards():
    plain = make_params([(5, 40), (3,)])
    source = stepfuse.AdamW(plain, state_dtype=torch.int8)
    step(source)
    target = stepfuse.AdamW(sharded_params(plain))
    target.load_state_dict(source.state_dict())
    assert_identical(whole(snapshot(target)), snapshot(source))
    back = stepfuse.AdamW(clones(plain))
    back.load_state_dict(target.state_dict())
    assert_identical(snapshot(back), snapshot(source))


def main():
    rank, size, store, folder, *names = sys.argv[1:]
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    newton_schulz.product_dtype = lambda stack: stack.dtype
    # Without a name, torch picks the back end by itself.
    dist.init_process_group(
        None if "zero_redundancy" in names else "gloo", f"file://{store}", timedelta(seconds=240), int(size), int(rank)
    )
    for name in names:
        torch.manual_seed(0)
        globals()[name](*[Path(folder)] * (name in ("save", "resume", "torch_checkpoint_with_our_options")))
        print(name, flush=True)
    dist.barrier()
    dist.destroy_process_group()
    os._exit(0)  # a thread of gloo that frees a tensor while Python shuts down would abort the process
