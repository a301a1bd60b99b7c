"""The optimizer's time inside Hugging Face's Trainer, on a small GPT-2."""

import statistics
import tempfile
import time

import torch
import transformers

import stepfuse


class Stopwatch(transformers.TrainerCallback):
    def __init__(self):
        self.times = []

    def on_pre_optimizer_step(self, *_, **__):
        self.start = time.perf_counter()

    def on_optimizer_step(self, *_, **__):
        self.times.append(time.perf_counter() - self.start)


def step_times(cls, **settings):
    config = transformers.GPT2Config(vocab_size=1000, n_embd=128, n_layer=12, n_head=4, bos_token_id=0, eos_token_id=0)
    data, stopwatch = [{"input_ids": ids, "labels": ids} for ids in torch.randint(1000, (64, 16))], Stopwatch()
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder, max_steps=20, save_strategy="no", use_cpu=True, disable_tqdm=True
        )
        model = transformers.GPT2LMHeadModel(config)
        trainer = transformers.Trainer(
            model, arguments, train_dataset=data, callbacks=[stopwatch], optimizer_cls_and_kwargs=(cls, settings)
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return stopwatch.times


def main():
    for name, fastest in (("NAdam", {"foreach": True}), ("AdamW", {"fused": True})):
        ours, theirs = [], []
        for _ in range(3):
            ours += step_times(getattr(stepfuse, name))
            theirs += step_times(getattr(torch.optim, name), **fastest)
        a, b = (1e3 * statistics.median(each) for each in (ours, theirs))
        print(f"{name}: {a:.2f} ms, torch {b:.2f} ms, {b / a:.2f}x")


if __name__ == "__main__":
    main()
