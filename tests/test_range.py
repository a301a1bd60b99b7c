"""Gradients near the ends of float32's range, wherever its state can hold the exact values."""

import pytest
import torch

from catalogue import BY_NAME, CASES
from harness import Twins, make_params, random_grads

SHAPES = [(5, 67), (7,)]
# The largest gradient whose square, weighted as the rule weighs it, still fits.
HUGE = {"Adadelta": 2e19, "Adagrad": 8e18, "Adafactor": 1e18, "RMSprop": 8e19}
HUGE |= {"ADOPT": 1e19, "Adan": 4e19, "RowwiseAdagrad": 8e18, "SOAP": 1e18}
# Prodigy keeps the square of a millionth of the gradient.
TINY = {"Prodigy": 1e-9}
# Rules that keep no squares go much further, both ways.
UNSQUARED = ("SGD", "ASGD", "LARS", "Lion", "Rprop", "Adamax", "Muon", "SGDScheduleFree")


def grads_of_size(params, size):
    return [size * grad.sign() * (0.5 + 0.5 * torch.rand_like(grad)) for grad in random_grads(params)]


def sizes():
    for case in CASES:
        yield case, HUGE.get(case.name, 1e20), {}
        # With no epsilon and no decay, nothing hides an error in a tiny gradient's update.
        exposed = {"SGD": {}, "ASGD": {}, "Lion": {}, "Rprop": {}, "Adadelta": {}, "Adafactor": {"eps": (1e-30, 1e-3)}}
        exposed |= {"SGDScheduleFree": {}, "CAME": {"eps": (1e-37, 1e-30)}}
        settings = exposed.get(case.name, {"eps": 1e-37})
        yield case, 1e-30 if case.name in UNSQUARED else TINY.get(case.name, 1e-15), settings
        if case.name in UNSQUARED:
            yield case, 1e30, {}


@pytest.mark.parametrize(
    ("case", "size", "settings"), [pytest.param(*each, id=f"{each[0].name}-{each[1]}") for each in sizes()]
)
def test_extreme_gradients_match_the_oracle(case, size, settings):
    twins = Twins(case, make_params(case.shapes(SHAPES)), case.needs | settings)
    for _ in range(7 if case.name == "RAdam" else 3):  # RAdam first uses its second moment at the sixth
        twins.step(grads_of_size(twins.params, size))
    twins.check()


def test_adafactor_takes_a_gradient_whose_square_does_not_fit():
    twins = Twins(BY_NAME["Adafactor"], make_params([(7,)]))
    twins.step(steps=20)
    twins.step(grads_of_size(twins.params, 5e19))
    twins.check()
