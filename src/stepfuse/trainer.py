"""Putting an optimizer into Hugging Face's Trainer. Only the instance is touched, so transformers is not imported."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from functools import partial, update_wrapper
from typing import Any

from torch import Tensor

import stepfuse
from stepfuse.clipping import clip_grad_norm_
from stepfuse.modes import ModalOptimizer
from stepfuse.optimizer import Optimizer
from stepfuse.optimizers.muon import Muon
from stepfuse.optimizers.muon_groups import muon_groups
from stepfuse.wrappers import unwrap


def use_in_trainer(trainer: Any, optimizer: str | type[Optimizer] = "AdamW", **options: Any) -> None:
    """Make a `transformers.Trainer` build this optimizer when it trains.

    The rate, the weight decay and its groups, and for Adam's family the betas and epsilon, come from the
    `TrainingArguments` unless `options` has them. With `ema_decay`, evaluation and `save_model` use the average.
    A Schedule-Free optimizer is in eval mode whenever the weights are saved, and after `train()`.

    Args:
        optimizer: a stepfuse class, or its name.
        options: arguments for its constructor.
    """
    if not hasattr(trainer, "optimizer_cls_and_kwargs"):
        raise TypeError(f"trainer must be a transformers.Trainer, not {type(trainer).__name__}")
    if trainer.optimizer is not None:
        raise ValueError("trainer has an optimizer already; call use_in_trainer before train(), without `optimizers`")
    cls = _class_of(optimizer)
    if "_stepfuse" not in vars(trainer):
        trainer._stepfuse = _Adapter(trainer)
    trainer._stepfuse.cls, trainer._stepfuse.options = cls, options
    trainer.optimizer_cls_and_kwargs = None  # so that it asks when it trains, with that run's model and arguments


def _class_of(optimizer: object) -> type[Optimizer]:
    def is_ours(cls: object) -> bool:
        return isinstance(cls, type) and issubclass(cls, Optimizer) and cls is not Optimizer

    classes = {name: cls for name, cls in vars(stepfuse).items() if is_ours(cls)}
    cls: Any = classes.get(optimizer) if isinstance(optimizer, str) else optimizer
    if not is_ours(cls):
        raise ValueError(f"optimizer must be a stepfuse class or one of {', '.join(classes)}, not {optimizer!r}")
    return cls


def _constructor_defaults(cls: type) -> dict[str, Any]:
    """The arguments that a class takes, with those that it hands on to its bases."""
    defaults: dict[str, Any] = {}
    for base in cls.__mro__[: cls.__mro__.index(Optimizer)]:
        arguments = inspect.signature(base).parameters.values()
        defaults = {each.name: each.default for each in arguments} | defaults
        if not any(each.kind is each.VAR_KEYWORD for each in arguments):
            break
    return defaults


def _intercept(owner: object, name: str, replacement: Callable[..., Any]) -> None:
    """Send calls of a method to `replacement`, which gets the original first."""
    if original := getattr(owner, name, None):
        setattr(owner, name, update_wrapper(partial(replacement, original), original))


class _Adapter:
    """Stands between one Trainer and those of its methods that concern the optimizer."""

    cls: type[Optimizer]
    options: dict[str, Any]

    def __init__(self, trainer: Any) -> None:
        self.trainer, self.is_checkpointing = trainer, False
        _intercept(trainer, "get_optimizer_cls_and_kwargs", self.class_and_settings)
        _intercept(trainer, "create_optimizer", self.create)
        _intercept(trainer.accelerator, "clip_grad_norm_", self.clip)
        _intercept(trainer, "_load_best_model", self.load_best)
        _intercept(trainer, "_inner_training_loop", self.train)
        for name in ("evaluation_loop", "save_model"):
            _intercept(trainer, name, self.with_average)
        for name in ("_save_checkpoint", "_tune_save_checkpoint"):
            _intercept(trainer, name, self.checkpoint)

    def class_and_settings(self, usual: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[type, dict[str, Any]]:
        arguments, accepted = self.trainer.args, _constructor_defaults(self.cls)
        adam = {"betas": (arguments.adam_beta1, arguments.adam_beta2), "eps": arguments.adam_epsilon}
        settings = {"lr": arguments.learning_rate, "weight_decay": arguments.weight_decay} | self.options
        if "weight_decay" not in accepted and settings.pop("weight_decay"):
            raise ValueError(f"weight_decay must be 0, since {self.cls.__name__} has none")
        if issubclass(self.cls, Muon):
            groups = muon_groups(self.trainer.model, betas=settings.pop("betas", adam["betas"]), eps=adam["eps"])
            return self.cls, settings | {"params": groups}
        is_adams_family = isinstance(accepted.get("eps"), float) and len(accepted.get("betas", ())) == 2
        # These keys are how a subclass replaces the Trainer's groups.
        own = {key: value for key, value in usual(*args, **kwargs)[1].items() if key in ("params", "optimizer_dict")}
        return self.cls, (adam if is_adams_family else {}) | settings | own

    def create(self, create_optimizer: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.trainer.optimizer is not None:
            return create_optimizer(*args, **kwargs)
        result, built = create_optimizer(*args, **kwargs), unwrap(self.trainer.optimizer)
        if not isinstance(built, self.cls):
            raise TypeError(
                f"{type(self.trainer).__name__}.create_optimizer built {type(built).__name__} by itself; "
                "it must take the class from self.get_optimizer_cls_and_kwargs"
            )
        if "weight_decay" in self.options and not isinstance(built, Muon):
            self.overrule_decay(built)
        return result

    def overrule_decay(self, optimizer: Optimizer) -> None:
        """The Trainer writes its arguments' decay into the groups, where it hides the constructor's."""
        names = set(self.trainer.get_decay_parameter_names(self.trainer.model))
        decayed = {param for name, param in self.trainer.model.named_parameters() if name in names}
        for group in optimizer.param_groups:
            if not decayed.isdisjoint(group["params"]):
                group["weight_decay"] = self.options["weight_decay"]

    def clip(self, usual: Callable[..., Any], parameters: Iterable[Tensor], *args: Any, **kwargs: Any) -> Any:
        """torch's clipping raises on sparse gradients. The others stay with Accelerate, which knows the sharding."""
        params = list(parameters)
        if not any(param.grad is not None and param.grad.is_sparse for param in params):
            return usual(params, *args, **kwargs)
        self.trainer.accelerator.unscale_gradients()
        return clip_grad_norm_(params, *args, **kwargs)

    def averaging(self) -> Optimizer | None:
        """The optimizer, if it exists and keeps an average."""
        optimizer = unwrap(self.trainer.optimizer)
        groups = optimizer.param_groups if isinstance(optimizer, Optimizer) else ()
        return optimizer if any(group.get("ema_decay") is not None for group in groups) else None

    def enter_eval_mode(self) -> None:
        """The Trainer does so only to evaluate. It calls the optimizer's train() before every step."""
        if isinstance(optimizer := unwrap(self.trainer.optimizer), ModalOptimizer):
            optimizer.eval()

    def train(self, loop: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = loop(*args, **kwargs)
        self.enter_eval_mode()
        return result

    def with_average(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.enter_eval_mode()
        optimizer = self.averaging()
        if optimizer is None or self.is_checkpointing or optimizer._runtime.swapped:
            return method(*args, **kwargs)
        with optimizer.ema_weights():
            return method(*args, **kwargs)

    def checkpoint(self, save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A checkpoint that can be resumed holds the trained weights. The average is in its optimizer's state."""
        self.is_checkpointing = not self.trainer.args.save_only_model
        try:
            return save(*args, **kwargs)
        finally:
            self.is_checkpointing = False

    def load_best(self, load_weights: Callable[[], None]) -> None:
        """The best score was that checkpoint's average's, so the last step's average must go."""
        self.enter_eval_mode()  # as that checkpoint was
        load_weights()
        if (optimizer := self.averaging()) is None:
            return
        if self.trainer.args.save_only_model:
            optimizer.state.clear()  # the loaded weights are the average
        else:
            self.trainer._load_optimizer_and_scheduler(self.trainer.state.best_model_checkpoint)
