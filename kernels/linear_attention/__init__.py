"""Attention with `relu(q) . relu(k)` for a score, in two steps between which devices can add up their summaries."""

from jaxvae.kernels.linear_attention.api import LinearAttention
from jaxvae.kernels.linear_attention.reference import Scale

__all__ = ["LinearAttention", "Scale"]
