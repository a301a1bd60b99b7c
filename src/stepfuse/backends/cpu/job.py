"""The one argument of a CPU kernel: an array of int64 words, most of them addresses."""

JOB = {
    name: at
    for at, name in enumerate(
        (
            "ticket",  # the next chunk that no thread has taken
            *(f"padding{word}" for word in range(7)),  # keeps the contended ticket in a cache line of its own
            "phase",  # twice the stage, plus one for its sweep
            "tensors",
            "chunks",
            "table",
            "numbers",
            "work",
            "owners",
            "partials",
            # Sparse gradients: see grouping.py.
            "bounds",
            "counts",
            "ids",
            "positions",
            "links",
            "heads",
            "slots",
        )
    )
}
