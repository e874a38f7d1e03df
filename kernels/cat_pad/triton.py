"""The causal cat+pad through jax-triton: the convolution's input pass, with nothing fused into it."""

from jaxvae.kernels.cat_pad.reference import Padding
from jaxvae.kernels.conv.notes import Video
from jaxvae.kernels.conv.triton import passes
from jaxvae.kernels.dispatch import default_target


def cat_pad(x: Video, cache: Video | None, padding: Padding) -> Video:
    return passes.cat_pad(default_target(), x, cache, padding)
