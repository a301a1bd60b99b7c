import copy

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import stepfuse

from catalogue import CASES, over
from harness import assert_identical, refused, snapshot


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(5, 4, sparse=True)
        self.shared = torch.nn.Linear(4, 4, bias=False)
        self.sometimes = torch.nn.Linear(4, 4, bias=False)

    def forward(self, ids, deep=True):
        x = self.shared(self.shared(self.table(ids)).tanh())
        return (self.sometimes(x) if deep else x).float().square().sum()


@over([case for case in CASES if case.name != "Prodigy"])  # which sums over all tensors
@pytest.mark.filterwarnings("error:.*lr_scheduler")
def test_it_equals_a_separate_step(case, device):
    model = Model().to(device, torch.bfloat16)
    models = model, copy.deepcopy(model)
    inside, after = optimizers = [case.make(each.parameters(), ema_decay=0.5) for each in models]
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.5) for each in optimizers]
    with inside.step_in_backward():
        for deep in (True, False, True):
            ids = torch.randint(5, (6,), device=device)
            after.zero_grad()
            for each in models:
                each(ids, deep).backward()
            after.step()
            for scheduler in schedulers:
                scheduler.step()
            assert all(param.grad is None for param in model.parameters())
    assert_identical(snapshot(inside), snapshot(after))


def test_refusals_and_removal():
    model, ids = Model(), torch.tensor([1, 2])
    with pytest.raises(RuntimeError, match="max_grad_norm"):
        stepfuse.Adam(model.parameters(), max_grad_norm=1.0).step_in_backward()
    optimizer = stepfuse.Adam(model.parameters())
    handle = optimizer.step_in_backward()
    for action in (optimizer.step, optimizer.step_in_backward, lambda: optimizer.add_param_group({"params": []})):
        with refused(optimizer, RuntimeError, "while step_in_backward"):
            action()
    handle.remove()
    model(ids).backward()
    assert not optimizer.state
    with pytest.raises(RuntimeError, match="zero_grad"):
        optimizer.step_in_backward()
    optimizer.step()
    assert len(optimizer.state) == 3


def test_a_replaced_parameter_is_noticed():
    model = torch.nn.Linear(2, 2)
    optimizer = stepfuse.SGD(model.parameters())
    optimizer.step_in_backward()
    model.weight = optimizer.param_groups[0]["params"][0] = torch.nn.Parameter(torch.ones(2, 2))
    with refused(optimizer, RuntimeError, "parameters have changed"):
        model(torch.ones(2)).sum().backward()


def test_a_parameter_thawed_later_is_stepped():
    model = Model().requires_grad_(False)
    optimizer = stepfuse.Adam(model.parameters())
    optimizer.step_in_backward()
    assert not model.shared.weight.requires_grad
    model.shared.requires_grad_(True)
    model(torch.tensor([1])).backward()
    assert list(optimizer.state) == [model.shared.weight]


def test_two_gradients_in_one_backward_are_refused():
    layer, head, x = torch.nn.Linear(3, 3), torch.nn.Linear(3, 1), torch.ones(3, requires_grad=True)
    optimizer = stepfuse.Adam([*layer.parameters(), *head.parameters()])
    optimizer.step_in_backward()

    def loss(reentrant):
        return head(checkpoint(layer, checkpoint(layer, x, use_reentrant=reentrant), use_reentrant=reentrant))

    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        loss(True).backward()
    optimizer.zero_grad()
    loss(False).backward()
    assert optimizer.state[head.weight]["step"] == 2


def test_a_backward_that_starts_in_a_reentrant_checkpoint_is_one_step():
    layers, x = [torch.nn.Linear(2, 2) for _ in range(3)], torch.ones(2, requires_grad=True)
    optimizer = stepfuse.Adam([param for layer in layers for param in layer.parameters()], ema_decay=0.9)
    optimizer.step_in_backward()

    def backward_through(*sequence):
        y = x
        for layer in sequence:
            y = checkpoint(layer, y, use_reentrant=True)
        y.sum().backward()

    for _ in range(2):
        backward_through(*layers)
    assert [state["ema_step"] for state in optimizer.state.values()] == [2] * 6
    copy.copy(optimizer)
    with pytest.raises(RuntimeError, match="while step_in_backward"):
        optimizer.step()
    with pytest.raises(RuntimeError, match="two gradients"):
        backward_through(layers[0], layers[0])
