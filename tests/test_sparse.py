import pytest
import torch

import stepfuse

from catalogue import BY_NAME, CASES, every_case, only, over
from harness import (
    Twins,
    assert_identical,
    assert_near,
    clones,
    default_float64,
    make_params,
    refused,
    snapshot,
    sparse_rows,
    step,
    wide,
)


def coo(indices, values, shape):
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=False)


def against_torch(param, grads):
    theirs = torch.nn.Parameter(wide(param).contiguous())
    a, b = stepfuse.SparseAdam([param], lr=0.1), torch.optim.SparseAdam([theirs], lr=0.1)
    for grad in grads:
        step(a, [grad.to(param.device)])
        step(b, [coo(grad._indices().clone(), grad._values().double(), grad.shape)])
    assert_near(param, theirs, 5e-6)
    for key, value in b.state[theirs].items():
        assert_near(a.state[param][key], value, 5e-6)
    return a


@pytest.mark.parametrize("width", [1, 16, 300])
def test_sparse_adam_is_torchs(width, device):
    (param,) = make_params([(9, width)], device=device)
    ids = [[3, 1, 3, 8, 3, 0], [], [1, 2], [5] * 40]
    optimizer = against_torch(param, [sparse_rows(param, each).cpu() for each in ids])
    assert "sparse gradients\n" in optimizer.explain()


def test_many_skewed_ids_on_several_threads():
    (param,) = make_params([(5000, 24)], torch.float64)
    against_torch(param, [sparse_rows(param, (5000 * torch.rand(count) ** 4).long()) for count in (30000, 100, 70000)])


ODD = {
    "strided values": lambda: coo([[2, 0, 2]], torch.randn(3, 4, 6)[:, :, ::2], (5, 4, 3)),
    "expanded values": lambda: coo([[2, 0, 2]], torch.randn(3).expand(3, 4, 3), (5, 4, 3)),
    "strided ids": lambda: coo(torch.tensor([[2, 9, 0, 9, 2, 9]])[:, ::2], torch.randn(3, 4, 3), (5, 4, 3)),
    "two sparse dimensions": lambda: coo([[2, 0, 2], [1, 3, 1]], torch.randn(3, 3), (5, 4, 3)),
    "all sparse": lambda: coo([[2, 0, 2], [1, 3, 1], [0, 2, 0]], torch.randn(3), (5, 4, 3)),
    "no sparse dimension": lambda: coo(torch.empty(0, 1, dtype=torch.int64), torch.randn(1, 5, 4, 3), (5, 4, 3)),
    "coalesced": lambda: torch.randn(5, 4, 3).relu().to_sparse(),
    "a stored zero": lambda: coo([[1]], torch.zeros(1, 4, 3), (5, 4, 3)),
}


@pytest.mark.parametrize("kind", ODD)
def test_any_coo_gradient(kind, device):
    (param,) = make_params([(5, 4, 3)], device=device)
    against_torch(param, [sparse_rows(param, [1, 2]).cpu(), ODD[kind](), ODD[kind]()])


def test_a_transposed_table(device):
    param = torch.nn.Parameter(torch.randn(6, 9, device=device).t())
    against_torch(param, [sparse_rows(param, [1, 7, 1]).cpu() for _ in range(2)])


def test_embeddings_as_autograd_makes_them(device):
    table = torch.nn.Embedding(10, 4, padding_idx=0, sparse=True, device=device)
    optimizer = stepfuse.SparseAdam(table.parameters())
    batch, before = torch.tensor([7, 2, 7], device=device), table.weight.detach().clone()
    table(torch.zeros_like(batch)).sum().backward()
    optimizer.step()
    assert_identical(table.weight.detach(), before)
    assert optimizer.state[table.weight]["step"] == 1
    table(batch).sum().backward()
    optimizer.step()
    assert batch.tolist() == [7, 2, 7]
    assert table.weight.ne(before).any(1).nonzero().flatten().tolist() == [2, 7]


@over([case for case in CASES if case.lazy])
def test_lazy_rules_change_only_stored_rows(case, device):
    tables = make_params([(6, 20), (4, 3)], device=device)
    dense = clones(tables)
    lazy, full = case.make(tables), case.make(dense)
    for optimizer in (lazy, full):
        optimizer.preinitialize()
    before = snapshot(lazy)
    for _ in range(3):
        step(
            full,
            [grad.to_dense() for grad in step(lazy, [sparse_rows(tables[0], [4, 1, 4]), sparse_rows(tables[1], [1])])],
        )
    after, expected = snapshot(lazy), snapshot(full)
    for index, stored in enumerate(([1, 4], [1])):
        idle = [row for row in range(len(tables[index])) if row not in stored]
        for old, new, wanted in zip(
            *([each[0][index], *each[1][index].values()] for each in (before, after, expected)), strict=True
        ):
            if torch.as_tensor(new).dim():
                assert_identical(new[idle], old[idle])
                new, wanted = new[stored], wanted[stored]
            assert_near(new, wanted, 5e-6)


@over([case for case in CASES if not case.lazy])
def test_other_rules_take_the_dense_equal(case, device):
    twins = Twins(case, make_params([(6, 20)], device=device))
    for ids in ([4, 1, 4, 0, 2, 3, 5], [], [2]):
        twins.step([sparse_rows(twins.params[0], ids)])
    twins.check()


@only("Adagrad", "SGD")
def test_torchs_own_sparse_paths_agree(case):
    params = make_params([(6, 5)], torch.float64)
    settings = {"momentum": 0.9} if case.name == "SGD" else {"lr_decay": 0.1}
    with default_float64():
        a, b = case.cls(params, **settings), case.namesake(clones(params), **settings)
        for ids in ([4, 1, 4], [2], [1, 3]):
            step(b, step(a, [sparse_rows(params[0], ids)]))
        resumed = case.cls(clones(b.param_groups[0]["params"]), **settings)
        resumed.load_state_dict(b.state_dict())  # SGD's buffer is sparse there
        step(resumed, step(a, [sparse_rows(params[0], [0])]))
    torch.testing.assert_close(snapshot(resumed), snapshot(a))


@every_case
@pytest.mark.parametrize("bad", [6, -1])
def test_an_id_out_of_range_is_refused(case, bad, device):
    params = make_params([(3, 4), (6, 4)], device=device)
    optimizer = case.make(params)
    with refused(optimizer, ValueError, "parameter 1 of group 0: its sparse gradient has an index out of range"):
        step(optimizer, [torch.ones(3, 4, device=device), sparse_rows(params[1], [1, bad])])


def test_a_column_out_of_range_is_refused():
    optimizer = stepfuse.SparseAdam(make_params([(3, 4)]))
    with refused(optimizer, ValueError, "out of range"):
        step(optimizer, [coo([[0], [5]], torch.ones(1), (3, 4))])


def test_sparse_parameters_are_refused_by_index():
    with pytest.raises(ValueError, match="parameter 1 of group 0: it is sparse"):
        stepfuse.SparseAdam([torch.ones(2), torch.ones(2).to_sparse()])


def test_complex_tables(device):
    twins = Twins(BY_NAME["SparseAdam"], make_params([(3, 5)], torch.complex64, device))
    twins.step([sparse_rows(twins.params[0], [2, 0, 1, 2])])
    twins.check()


def test_sparse_steps_are_differentiable():
    def stepped(values):
        weight = torch.ones(4, 2, dtype=torch.float64, requires_grad=True).clone()
        step(stepfuse.SparseAdam([weight], eps=0.1, differentiable=True), [coo([[1, 3, 1]], values, (4, 2))])
        return weight

    assert torch.autograd.gradcheck(stepped, torch.randn(3, 2, dtype=torch.float64, requires_grad=True))
