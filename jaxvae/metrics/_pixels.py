"""PSNR and SSIM, from DeepMind's PIX."""

import dm_pix
import jax.numpy as jnp
from jaxtyping import Array, Float32

from jaxvae.metrics._frames import Pixels, check_pair, map_frames

_WINDOW = 11


def psnr(a: Pixels, b: Pixels) -> Float32[Array, " *frames"]:
    """Returns each frame's peak signal-to-noise ratio in dB, which is infinite for a perfect copy.

    Args:
        a: Pictures or videos in [-1, 1], channels last. They are not clamped.
        b: The same shape.
    """
    check_pair("psnr", a, b)
    return map_frames(frame_psnr, None, a, b)


def ssim(a: Pixels, b: Pixels) -> Float32[Array, " *frames"]:
    """Returns each frame's structural similarity (Wang et al., 2004), which is 1 for a perfect copy.

    It is the mean over the channels, and over every place where an 11x11 Gaussian window of sigma 1.5 fits.

    Args:
        a: Pictures or videos in [-1, 1], channels last, of at least 11 pixels a side. They are not clamped.
        b: The same shape.
    """
    check_pair("ssim", a, b, _WINDOW)
    return map_frames(frame_ssim, None, a, b)


def frame_psnr(_: None, a: Array, b: Array) -> Array:
    return jnp.asarray(dm_pix.psnr(_from_black(a), _from_black(b)))


def frame_ssim(_: None, a: Array, b: Array) -> Array:
    return jnp.asarray(dm_pix.ssim(_from_black(a), _from_black(b), filter_size=_WINDOW, filter_sigma=1.5))


def _from_black(x: Array) -> Array:
    """Returns pixels in [0, 1]. SSIM compares brightness, so it needs black at 0."""
    return (x.astype(jnp.float32) + 1) / 2
