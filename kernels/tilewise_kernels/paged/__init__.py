"""Causal attention over a paged KV cache."""

from tilewise_kernels.paged.batch import PagedBatch, paged_attention, rotate_and_attend

__all__ = ["PagedBatch", "paged_attention", "rotate_and_attend"]
