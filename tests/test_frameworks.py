"""Real training frameworks, each with a checkpoint and a resume."""

import re

import lightning
import opacus
import pytest
import schedulefree
import torch
import transformers
from accelerate import Accelerator
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.plugins import MixedPrecision

import stepfuse

from harness import ROOT, assert_identical, make_params, snapshot, step

pytestmark = pytest.mark.filterwarnings("ignore")


def run_trainer(folder, library, dtype=torch.float32, resume=None, name="NAdam", **options):
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=32, n_positions=8, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    model = transformers.GPT2LMHeadModel(config).to(dtype)
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(32, (24, 8))]
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=6,
        save_steps=3,
        per_device_train_batch_size=4,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        learning_rate=123.0,
        weight_decay=0.05,
    )
    settings = {"lr": 1e-2, "eps": 1e-4, "weight_decay": 0.5, **options}
    trainer = transformers.Trainer(
        model, arguments, train_dataset=data, optimizer_cls_and_kwargs=(getattr(library, name), settings)
    )
    trainer.train(resume_from_checkpoint=resume)
    return stepfuse.unwrap(trainer.optimizer)


def test_the_trainer_gives_torchs_result(tmp_path):
    ours, theirs = (run_trainer(tmp_path / library.__name__, library) for library in (stepfuse, torch.optim))
    torch.testing.assert_close(snapshot(ours), snapshot(theirs))
    from_torch = run_trainer(tmp_path / "moved", stepfuse, resume=tmp_path / "torch.optim" / "checkpoint-3")
    torch.testing.assert_close(snapshot(from_torch), snapshot(theirs))
    # Without use_in_trainer, the rate is the keywords' and the decay is the arguments'.
    assert [(group["initial_lr"], group["weight_decay"]) for group in ours.param_groups] == [(1e-2, 0.05), (1e-2, 0.0)]


@pytest.mark.parametrize(
    "options", [{}, {"dtype": torch.bfloat16, "state_dtype": torch.int8, "ema_decay": 0.9}], ids=["plain", "narrow"]
)
def test_the_trainer_resumes_exactly(tmp_path, options):
    unbroken = run_trainer(tmp_path / "a", stepfuse, **options)
    resumed = run_trainer(tmp_path / "b", stepfuse, resume=tmp_path / "a" / "checkpoint-3", **options)
    assert_identical(snapshot(resumed), snapshot(unbroken))


def test_accelerate(tmp_path):
    def prepared():
        torch.manual_seed(0)
        accelerator, model = Accelerator(cpu=True), torch.nn.Linear(40, 4).bfloat16()
        inner = stepfuse.AdamW(model.parameters(), max_grad_norm=1.0, state_dtype=torch.int8)
        step(inner)
        before = snapshot(inner)
        model, optimizer = accelerator.prepare(model, inner)
        assert stepfuse.unwrap(optimizer) is stepfuse.unwrap(inner) is inner
        assert_identical(snapshot(inner), before)
        return accelerator, model, optimizer

    def train(accelerator, model, optimizer, value):
        optimizer.zero_grad()
        accelerator.backward(model(torch.full((40,), value, dtype=torch.bfloat16)).sum())
        optimizer.step()

    first, second = prepared(), prepared()
    train(*first, 1.0)
    first[0].save_state(tmp_path)
    second[0].load_state(tmp_path)
    for each in (first, second):
        train(*each, torch.inf)
        train(*each, 2.0)
    assert_identical(snapshot(second[2]), snapshot(first[2]))
    assert stepfuse.unwrap(second[2]).skipped_steps == 1


class Regression(lightning.LightningModule):
    def __init__(self, make_optimizer):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.make_optimizer, self.norms = torch.nn.Linear(4, 1), make_optimizer, []

    def training_step(self, batch, _):
        return self.layer(batch).float().square().mean()

    def on_train_batch_end(self, *_):
        self.norms.append(float(getattr(self.optimizers(), "grad_norm", 0)))

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


def fit(folder, make_optimizer, epochs, resume=None, **settings):
    module = Regression(make_optimizer)
    # On a CPU, Lightning would turn "16-mixed" into bfloat16. Given as a plugin it stays, with its scaler.
    precision = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=2.0**18))
    trainer = lightning.Trainer(
        default_root_dir=folder,
        accelerator="cpu",
        plugins=[precision],
        max_epochs=epochs,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        enable_checkpointing=False,
        **settings,
    )
    trainer.fit(module, torch.utils.data.DataLoader(torch.randn(24, 4) + 1, batch_size=4), ckpt_path=resume)
    return trainer, module


def test_lightning_with_16_mixed_and_clipping(tmp_path):
    theirs, _ = fit(tmp_path, torch.optim.NAdam, 2, gradient_clip_val=0.1)
    fit(tmp_path, stepfuse.NAdam, 1, gradient_clip_val=0.1)[0].save_checkpoint(tmp_path / "half.ckpt")
    ours, _ = fit(tmp_path, stepfuse.NAdam, 2, tmp_path / "half.ckpt", gradient_clip_val=0.1)
    torch.testing.assert_close(snapshot(ours.optimizers[0]), snapshot(theirs.optimizers[0]))
    assert 0 < snapshot(ours.optimizers[0])[1][0]["step"] < 12  # the first steps overflowed


def test_schedule_free_in_the_plain_trainer_gives_its_authors_result(tmp_path):
    ours, theirs = (run_trainer(tmp_path, library, name="AdamWScheduleFree") for library in (stepfuse, schedulefree))
    torch.testing.assert_close(snapshot(ours)[0], snapshot(theirs)[0])


def test_schedule_free_in_lightning_with_the_documented_callback(tmp_path):
    names = {"lightning": lightning}
    exec(re.search(r"^class Modes\(.*?(?=^\S)", (ROOT / "docs" / "frameworks.md").read_text(), re.S | re.M)[0], names)

    def run(library, epochs, resume=None):
        return fit(tmp_path, library.AdamWScheduleFree, epochs, resume, callbacks=[names["Modes"]()])[0]

    run(stepfuse, 1).save_checkpoint(tmp_path / "half.ckpt")
    unbroken, resumed, theirs = run(stepfuse, 2), run(stepfuse, 2, tmp_path / "half.ckpt"), run(schedulefree, 2)
    assert not unbroken.optimizers[0].param_groups[0]["train_mode"]
    assert_identical(snapshot(resumed.optimizers[0]), snapshot(unbroken.optimizers[0]))
    torch.testing.assert_close(snapshot(unbroken.optimizers[0])[0], snapshot(theirs.optimizers[0])[0])


def test_lightnings_wrapper_sees_live_figures(tmp_path):
    trainer, module = fit(tmp_path, lambda params: stepfuse.NAdam(params, max_grad_norm=0.1, fused=True), 2)
    wrapper, inner = module.optimizers(), trainer.optimizers[0]
    assert wrapper is not inner and stepfuse.unwrap(wrapper) is inner
    assert wrapper.skipped_steps == 12 - inner.state[module.layer.weight]["step"] > 0
    assert len(set(module.norms)) > 5
    saved = wrapper.state_dict()
    saved["param_groups"][0]["lr"] = 0.25
    wrapper.load_state_dict(saved)
    assert inner.param_groups[0]["lr"] == 0.25


def test_lightnings_command_line_needs_the_full_name(monkeypatch, capsys):
    def optimizer_for(*args):
        return LightningCLI(BoringModel, args=list(args), run=False).model.configure_optimizers()

    monkeypatch.setattr("sys.argv", ["train.py"])
    ours = optimizer_for("--optimizer=stepfuse.AdamW", "--optimizer.ema_decay=0.99", "--optimizer.state_dtype=int8")
    assert type(ours) is stepfuse.AdamW
    assert (ours.defaults["ema_decay"], ours.defaults["state_dtype"]) == (0.99, torch.int8)
    assert type(optimizer_for("--optimizer=torch.optim.AdamW")) is torch.optim.AdamW
    with pytest.raises(SystemExit):
        optimizer_for("--optimizer=AdamW")
    assert "Multiple subclasses" in capsys.readouterr().err


def test_unwrap_sees_through_opacus_and_nested_wrappers():
    inner = stepfuse.SGD(make_params())
    private = opacus.optimizers.DPOptimizer(inner, noise_multiplier=1.0, max_grad_norm=1.0, expected_batch_size=1)
    assert stepfuse.unwrap(private) is inner
    assert stepfuse.unwrap(Accelerator(cpu=True).prepare(private)) is inner
