"""The causal cat+pad through jax-triton: the convolution's input pass, with nothing fused into it."""

from jaxvae.compilation.target import default_target
from jaxvae.kernels.cat_pad.reference import Padding
from jaxvae.kernels.conv.fusion_hints import Video
from jaxvae.kernels.conv.triton import passes


def cat_pad(x: Video, cache: Video | None, padding: Padding) -> Video:
    return passes.cat_pad(default_target(), x, cache, padding)
