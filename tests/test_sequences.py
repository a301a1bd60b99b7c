"""Random histories of steps, saves, loads and moves, against the oracle."""

import copy

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from catalogue import every_case
from harness import Twins, default_float64, make_params, params_of, random_grads, through_file

SHAPES = [(3, 18), (5,), (2, 3, 2, 2)]
WHICH = st.integers(0, len(SHAPES) - 1)
ACTIONS = st.one_of(
    st.tuples(st.just("step"), st.lists(st.booleans(), min_size=3, max_size=3)),
    st.tuples(st.just("step"), st.just([True] * 3)),
    st.tuples(st.sampled_from(["move", "transpose", "replace state", "save", "roll back", "rebuild", "copy"]), WHICH),
    st.tuples(st.just("rate"), st.sampled_from([0.0, 0.01, 0.05])),
)


@every_case
@settings(max_examples=15, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(actions=st.lists(ACTIONS, min_size=6, max_size=16))
def test_any_history_matches_the_oracle(case, actions):
    torch.manual_seed(0)
    with default_float64():
        twins, saved = Twins(case, make_params(case.shapes(SHAPES), torch.float64)), None
        for action, argument in actions:
            param = twins.params[argument] if isinstance(argument, int) else None
            if action == "step":
                twins.step(
                    [grad if flag else None for grad, flag in zip(random_grads(twins.params), argument, strict=True)]
                )
            elif action == "move":
                param.data = param.data.clone()
            elif action == "transpose":
                param.data = param.data.transpose(0, -1).contiguous().transpose(0, -1)
            elif action == "replace state" and param in twins.ours.state:
                twins.ours.state[param] = copy.deepcopy(twins.ours.state[param])
            elif action == "save":
                saved = through_file(twins.ours.state_dict()), copy.deepcopy(twins.oracle.state_dict())
            elif action == "roll back" and saved:
                twins.ours.load_state_dict(saved[0])
                twins.oracle.load_state_dict(copy.deepcopy(saved[1]))
            elif action == "rebuild":
                state_dict, twins.ours = twins.ours.state_dict(), case.make(twins.params)
                twins.ours.load_state_dict(state_dict)
            elif action == "copy":
                twins.ours = copy.deepcopy(twins.ours)
                twins.params = params_of(twins.ours)
            elif action == "rate":
                twins.ours.param_groups[0]["lr"] = twins.oracle.param_groups[0]["lr"] = argument
            twins.check()
