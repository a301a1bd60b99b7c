"""Embedding bags whose gradients reach the optimizer pooled."""

from stepfuse.nn.modules import EmbeddingBag, EmbeddingBags

__all__ = ["EmbeddingBag", "EmbeddingBags"]
