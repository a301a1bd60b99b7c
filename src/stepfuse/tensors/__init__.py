"""Facts about tensors: metadata, memory, shards, sparse ids, and fitting state to a parameter."""
