"""`use_in_trainer`, on a real Trainer."""

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import stepfuse

from catalogue import every_case
from harness import assert_identical, snapshot

pytestmark = pytest.mark.filterwarnings("ignore")

ARGUMENTS = dict(learning_rate=1e-2, weight_decay=0.3, adam_beta1=0.8, adam_beta2=0.9, adam_epsilon=1e-4)
QUIET = dict(use_cpu=True, report_to=[], disable_tqdm=True, per_device_train_batch_size=4)


def make_trainer(folder, kind="plain", cls=transformers.Trainer, **arguments):
    torch.manual_seed(0)
    sizes = dict(vocab_size=32, n_positions=8, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, tie_word_embeddings=False))
    model.get_input_embeddings().sparse = kind == "sparse"
    if kind == "peft":
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=2, fan_in_fan_out=True))
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(32, (16, 8))]
    settings = ARGUMENTS | QUIET | dict(max_steps=4, save_steps=2, max_grad_norm=0.05, optim="adamw_torch") | arguments
    return cls(model, transformers.TrainingArguments(folder, **settings), train_dataset=data, eval_dataset=data)


def trained(trainer, *optimizer, resume=None, **options):
    stepfuse.use_in_trainer(trainer, *optimizer, **options)
    trainer.train(resume_from_checkpoint=resume)
    return stepfuse.unwrap(trainer.optimizer)


def built(trainer, *optimizer, **options):
    stepfuse.use_in_trainer(trainer, *optimizer, **options)
    return trainer.create_optimizer()


@pytest.mark.parametrize("kind", ["plain", "peft"])
def test_adamw_gives_the_weights_of_adamw_torch(tmp_path, kind):
    theirs = make_trainer(tmp_path, kind)
    theirs.train()
    ours = trained(make_trainer(tmp_path, kind))
    assert type(ours) is stepfuse.AdamW
    torch.testing.assert_close(snapshot(ours), snapshot(theirs.optimizer))


def test_sparse_gradients_are_clipped_as_dense_ones_are(tmp_path):
    sparse, dense = (
        trained(make_trainer(tmp_path, kind, weight_decay=0), "Adagrad", eps=1e-3) for kind in ("sparse", "plain")
    )
    assert "sparse gradients" in sparse.explain()
    torch.testing.assert_close(snapshot(sparse), snapshot(dense))


@pytest.mark.parametrize(
    ("kind", "name", "options"),
    [
        ("plain", "AdamW", {"ema_decay": 0.9, "state_dtype": "int8"}),
        ("peft", "AdamW", {"ema_decay": 0.9}),
        ("plain", "Muon", {}),
        ("plain", "AdamWScheduleFree", {"ema_decay": 0.9}),
        ("plain", "Prodigy", {"lr": 1.0}),
        ("sparse", "SparseAdam", {}),
    ],
)
def test_a_checkpoint_resumes_exactly(tmp_path, kind, name, options):
    unbroken = trained(make_trainer(tmp_path / "a", kind, eval_strategy="steps", eval_steps=2), name, **options)
    resumed = trained(make_trainer(tmp_path / "b", kind), name, resume=tmp_path / "a" / "checkpoint-2", **options)
    assert_identical(snapshot(resumed), snapshot(unbroken))


def test_evaluation_and_save_model_use_the_average(tmp_path):
    trainer = make_trainer(tmp_path)
    optimizer = trained(trainer, ema_decay=0.9)
    before, average = snapshot(optimizer), dict(optimizer.ema_state_dict(trainer.model))
    trainer.save_model(tmp_path / "final")
    assert_identical(load_file(tmp_path / "final" / "model.safetensors"), average)
    assert_identical(load_file(tmp_path / "checkpoint-4" / "model.safetensors"), dict(trainer.model.state_dict()))
    plain = make_trainer(tmp_path)
    plain.model.load_state_dict(average)
    assert trainer.evaluate()["eval_loss"] == plain.evaluate()["eval_loss"]
    assert_identical(snapshot(optimizer), before)


@pytest.mark.parametrize("save_only_model", [False, True])
def test_the_best_model_is_the_average_that_scored_best(tmp_path, save_only_model):
    # The loss falls, so the highest is the earliest.
    best = dict(load_best_model_at_end=True, metric_for_best_model="loss", greater_is_better=True)
    trainer = make_trainer(tmp_path, eval_strategy="steps", eval_steps=2, save_only_model=save_only_model, **best)
    trained(trainer, ema_decay=0.5)
    assert trainer.state.best_global_step == 2
    assert trainer.evaluate()["eval_loss"] == trainer.state.best_metric


@pytest.mark.parametrize("load_best", [False, True])
def test_schedule_free_is_saved_and_left_at_its_average(tmp_path, load_best):
    best = dict(load_best_model_at_end=True, metric_for_best_model="loss", greater_is_better=True)
    trainer = make_trainer(tmp_path, **(best | dict(eval_strategy="steps", eval_steps=2) if load_best else {}))
    optimizer = trained(trainer, "AdamWScheduleFree")
    assert not optimizer.param_groups[0]["train_mode"]
    saved = load_file(tmp_path / f"checkpoint-{2 if load_best else 4}" / "model.safetensors")
    assert_identical(saved, dict(trainer.model.state_dict()))


@every_case
def test_settings_come_from_the_arguments_unless_given(case, tmp_path):
    decay = 0 if case.name == "Rprop" else 0.3
    groups = built(make_trainer(tmp_path, weight_decay=decay), case.name).param_groups
    assert [(group["lr"], group["weight_decay"]) for group in (groups[0], groups[-1])] == [(1e-2, decay), (1e-2, 0)]
    takes_adams = "Adam" in case.name or case.name in ("LAMB", "Muon", "ADOPT", "Prodigy", "SOAP")
    assert (groups[-1].get("betas") == (0.8, 0.9)) == (groups[-1].get("eps") == 1e-4) == takes_adams
    assert groups[-1].get("use_muon", True) == (case.name != "Muon")

    groups = built(make_trainer(tmp_path, weight_decay=0), case.cls, lr=0.5, weight_decay=decay).param_groups
    assert [(group["lr"], group["weight_decay"]) for group in (groups[0], groups[-1])] == [(0.5, decay), (0.5, 0)]


def test_a_subclass_keeps_its_own_groups(tmp_path):
    class HeadOnly(transformers.Trainer):
        def create_optimizer(self, model=None):
            cls, settings = self.get_optimizer_cls_and_kwargs(self.args)
            self.optimizer = cls([{"params": [self.model.lm_head.weight], "lr": 0.25}], **settings)
            return self.optimizer

    optimizer = built(make_trainer(tmp_path, cls=HeadOnly), "Lion")
    assert type(optimizer) is stepfuse.Lion
    assert [group["lr"] for group in optimizer.param_groups] == [0.25]


def test_what_cannot_work_is_refused(tmp_path):
    class Stubborn(transformers.Trainer):
        def create_optimizer(self, model=None):
            self.optimizer = torch.optim.AdamW(self.model.parameters())

    with pytest.raises(TypeError, match="built AdamW by itself"):
        built(make_trainer(tmp_path, cls=Stubborn))
    with pytest.raises(TypeError, match="trainer must be"):
        stepfuse.use_in_trainer("AdamW")
    trainer = make_trainer(tmp_path)
    for optimizer in ("Adamw", torch.optim.AdamW):
        with pytest.raises(ValueError, match=r"optimizer must be.*AdamW"):
            stepfuse.use_in_trainer(trainer, optimizer)
    with pytest.raises(ValueError, match="weight_decay must be 0"):
        built(trainer, "Rprop")
    built(trainer, "SGD")
    with pytest.raises(ValueError, match="has an optimizer already"):
        stepfuse.use_in_trainer(trainer)
