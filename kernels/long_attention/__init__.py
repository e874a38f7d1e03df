"""Attention with one wide head over thousands of keys, as in the middle of an autoencoder for large pictures."""

from jaxvae.kernels.long_attention.api import long_attention

__all__ = ["long_attention"]
