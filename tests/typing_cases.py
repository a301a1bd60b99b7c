"""Checked by mypy in `make lint`, which fails if an ignored error is no longer found."""

import stepfuse


def options_are_typed() -> None:
    stepfuse.AdamW([], ema_decay=0.5, state_dtype="int8")
    stepfuse.Lion([], maximize=True, master_bits=24)
    stepfuse.AdamW([], ema_deacy=0.5)  # type: ignore[call-arg]
    stepfuse.Lion([], master_bits="24")  # type: ignore[arg-type]
