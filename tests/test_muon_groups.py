"""Which rule each parameter of a model gets from `muon_groups`."""

import re

import pytest
import torch
import transformers
from torch import nn

import stepfuse

from harness import ROOT, assert_identical, clones, params_of, step, through_file

TEXT = dict(hidden_size=16, intermediate_size=24, num_hidden_layers=1, num_attention_heads=2, vocab_size=40)
EXPERTS = TEXT | dict(num_key_value_heads=2, num_local_experts=2, num_experts_per_tok=1)
# A configuration, then patterns for the tensors of several dimensions that get AdamW with and without decay.
# At this width, Mamba's dt_proj has one column.
ARCHITECTURES = {
    "LlamaModel": (TEXT, "embed_tokens", None),
    "LlamaForCausalLM": (TEXT, "embed_tokens|lm_head", None),
    "LlamaForSequenceClassification": (TEXT, "embed_tokens|score", None),
    "GPT2Model": (dict(n_layer=1), "wte|wpe", None),
    "MixtralForCausalLM": (EXPERTS, "embed_tokens|lm_head", None),
    "GptOssModel": (EXPERTS, "embed_tokens", "proj_bias"),
    "SwitchTransformersModel": ({}, "shared|relative_attention_bias", None),
    "MambaForCausalLM": (TEXT, "embeddings|conv1d", "A_log|dt_proj"),
    "JambaModel": (EXPERTS | dict(num_hidden_layers=2), "embed_tokens|conv1d", "A_log|dt_proj"),
    "BertModel": (TEXT, "_embeddings", None),
    "BertForPreTraining": (TEXT, "_embeddings|seq_relationship", None),
    "DistilBertForSequenceClassification": (dict(n_layers=1), "_embeddings|^classifier", None),
    "T5ForConditionalGeneration": (dict(num_layers=1), "shared|relative_attention_bias", None),
    "WhisperModel": ({}, "embed_", None),
    "ViTModel": (TEXT, None, "cls_token|position_embeddings"),
    "SwinForImageClassification": ({}, "classifier", "bias_table"),
    "ConvNextModel": ({}, "dwconv", None),
    "ResNetForImageClassification": ({}, "classifier", None),
}


def build(name, device="meta"):
    cls = getattr(transformers, name)
    with torch.device(device):
        return cls(cls.config_class(**ARCHITECTURES[name][0]))


def roles(model, **options):
    def role(group):
        return "muon" if group.get("use_muon", True) else "outer" if group["weight_decay"] else "vector"

    groups = stepfuse.Muon(stepfuse.muon_groups(model, **options)).param_groups
    return {name: role(group) for group in groups for name in group["param_names"]}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architectures(name):
    model, (_, outer, undecayed) = build(name).requires_grad_(), ARCHITECTURES[name]

    def expected(key, param):
        if param.dim() < 2 or (undecayed and re.search(undecayed, key)):
            return "vector"
        return "outer" if outer and re.search(outer, key) else "muon"

    assert roles(model) == {key: expected(key, param) for key, param in model.named_parameters()}
    groups = stepfuse.muon_groups(model)
    assert len(groups) <= 3
    stacks = {key for group in groups if group.get("stacked") for key, param in group["params"] if param.dim() > 2}
    assert stacks == {key for key, _ in model.named_parameters() if re.search(r"experts\.\w+_proj$", key)}


def test_a_wrapper_has_a_head_only_outside_its_backbone():
    backbone = build("LlamaModel")
    assert list(roles(nn.Sequential(backbone)).values()).count("outer") == 1
    assert roles(nn.ModuleDict({"head": nn.Linear(16, 3, device="meta"), "body": backbone}))["head.weight"] == "outer"


def test_a_convnet_with_experts_and_loose_parameters():
    loose = nn.Module()
    loose.w1, loose.positions = nn.Parameter(torch.randn(2, 8, 4)), nn.Parameter(torch.randn(5, 8))
    loose.weights = nn.ParameterList([torch.randn(8, 8)])
    normed = nn.utils.parametrizations.weight_norm(nn.Conv1d(8, 8, 3, bias=False))
    layers = [nn.Conv2d(1, 8, 3, bias=False), nn.Conv2d(8, 8, 3, groups=8, bias=False), normed, loose, nn.Linear(8, 3)]
    groups = stepfuse.Muon(stepfuse.muon_groups(model := nn.Sequential(*layers))).param_groups
    assert [(group["param_names"], group.get("stacked")) for group in groups] == [
        (["0.weight", "2.parametrizations.weight.original1", "3.weights.0"], False),
        (["1.weight", "4.weight"], None),
        (["2.parametrizations.weight.original0", "3.positions", "4.bias"], None),
        (["3.w1"], True),
    ]
    assert [roles(model, heads=[model[0]])[key] for key in ("0.weight", "4.weight")] == ["outer", "muon"]


def test_each_expert_moves_as_a_matrix_of_its_own():
    model = build("MixtralForCausalLM", "cpu")
    experts = model.model.layers[0].mlp.experts.gate_up_proj
    apart = clones(experts)
    step(stepfuse.Muon(stepfuse.muon_groups(model), lr=0.1))
    step(stepfuse.Muon(apart, lr=0.1), list(experts.grad))
    torch.testing.assert_close(experts, torch.stack(apart))


@pytest.mark.parametrize("name", ["LlamaModel", "MambaForCausalLM", "MixtralForCausalLM"])
def test_the_changelogs_step_loads_a_released_checkpoint_whole(name):
    saved = torch.load(ROOT / "tests" / "checkpoints" / "muon" / f"{name}.pt", weights_only=True)
    code = re.search(r"### Upgrading.*?```python\n([^`]*Muon\([^`]*)```", (ROOT / "CHANGELOG.md").read_text(), re.S)[1]
    scope = {"stepfuse": stepfuse, "model": build(name, "cpu"), "saved": saved}
    exec(code, scope)
    optimizer = scope["optimizer"]
    assert len(saved["state"]) == len(params_of(optimizer))
    assert_identical(through_file(optimizer.state_dict())["state"], saved["state"])
    assert optimizer.param_groups[0]["stacked"] == (name != "MambaForCausalLM")
    step(optimizer)
    assert {float(state["step"]) for state in optimizer.state.values() if "step" in state} == {3}


def test_a_model_that_keeps_its_groups_loads_a_released_checkpoint_as_it_is():
    saved = torch.load(ROOT / "tests" / "checkpoints" / "muon" / "MixtralForCausalLM.pt", weights_only=True)
    optimizer = stepfuse.Muon(stepfuse.muon_groups(build("MixtralForCausalLM", "cpu")))
    assert [each["param_names"] for each in optimizer.param_groups] == [e["param_names"] for e in saved["param_groups"]]
    optimizer.load_state_dict(saved)
    assert_identical(optimizer.state_dict()["state"], saved["state"])
    assert optimizer.param_groups[0]["stacked"]
