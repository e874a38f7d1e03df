"""The causal concatenation and padding, in one pass over memory."""

from jaxvae.kernels.cat_pad.api import causal_cat_pad

__all__ = ["causal_cat_pad"]
