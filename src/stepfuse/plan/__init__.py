"""From tensors to batches: checks, state, shards and the order of launches."""
