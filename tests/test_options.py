"""The options that all constructors share, as people and tools see them."""

import pytest
from jsonargparse import ArgumentParser

from stepfuse.options import FLAGS, OPTIONS, FlagsAndOptions

from catalogue import every_case
from harness import make_params

SET = {"max_grad_norm": 2.0, "ema_decay": 0.5, "ema_warmup": True, "state_dtype": "bfloat16", "master_bits": 24}
SET |= {"caution": True, "cautious_decay": True}


def test_every_option_has_a_type_and_a_default():
    assert FlagsAndOptions.__annotations__.keys() == {*FLAGS, *OPTIONS, "process_group"}
    assert SET.keys() == OPTIONS.keys()


@every_case
def test_options_reach_the_groups_and_a_misspelt_one_is_refused(case):
    flags = {"maximize": True, "differentiable": False, "foreach": False, "capturable": True, "fused": True}
    (group,) = case.make(make_params([(2, 2)]), **SET, **flags).state_dict()["param_groups"]
    assert {key: (FLAGS | group)[key] for key in SET | flags} == SET | flags
    with pytest.raises(TypeError, match=f"{case.name}.*unexpected keyword argument 'ema_deacy'"):
        case.make(make_params([(2, 2)]), ema_deacy=0.5)


@every_case
def test_jsonargparse_sees_the_options(case):
    parser = ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(case.cls, "optimizer", skip={"params"})
    given = SET | {"lr": 0.5, "maximize": True}
    parsed = parser.parse_args([f"--optimizer.{key}={value}" for key, value in given.items()]).optimizer
    assert {key: parsed[key] for key in given} == given
