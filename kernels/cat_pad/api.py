"""Checks the arguments of the causal cat+pad, and chooses its back end."""

import functools
import importlib
from collections.abc import Callable, Sequence

import jax

from jaxvae.compilation.autodiff import opaque, with_gradient_of
from jaxvae.compilation.target import Target, default_target
from jaxvae.kernels.cat_pad import reference
from jaxvae.kernels.conv.hopper import require_mosaic_gpu
from jaxvae.kernels.conv.self_check import require_usable
from jaxvae.kernels.conv.triton import MAX_CHANNELS, TRITON
from jaxvae.kernels.fallback import Declined, guard, select

CatPad = Callable[..., jax.Array]


def causal_cat_pad(
    x: jax.Array,
    cache: jax.Array | None,
    padding: Sequence[int | Sequence[int]],
    *,
    implementation: str | None = None,
) -> jax.Array:
    """Writes `[zeros, cache, x]` along time, inside a border of zeros, in one pass over one device's arrays.

    With a padding of 3 before time, a cache `c` and frames `a b`, the result is `0 0 c a b`.

    Args:
        x: (batch, time, height, width, channels).
        cache: Earlier frames, or None. They take the place of the padding before `x`; if there are more than that,
            the last ones count.
        padding: For time, height and width, a pair (before, after) or a number. A number pads only before time,
            and both sides of height and width.
        implementation: "mosaic_gpu" (Hopper), "triton" (other NVIDIA GPUs, with jax-triton), "xla" or "mosaic_tpu".
            By default the first of these that applies; a named one runs, or raises with its reason for declining.
    """
    pairs = _pairs(padding)
    if x.ndim != 5:
        raise ValueError(f"x has shape {x.shape}, but must be (batch, time, height, width, channels).")
    if cache is not None:
        if (cache.shape[:1], cache.shape[2:], cache.dtype) != (x.shape[:1], x.shape[2:], x.dtype):
            raise ValueError(
                f"The cache is {cache.dtype}{list(cache.shape)} and x is {x.dtype}{list(x.shape)}, but they may "
                "differ only in their number of frames."
            )
        used = min(cache.shape[1], pairs[0][0])
        cache = cache[:, cache.shape[1] - used :] if used else None
    target = default_target()
    back_ends: dict[str, Callable[[], CatPad]] = {
        "mosaic_gpu": lambda: _mosaic_gpu(x, target),
        "triton": lambda: _triton(x, target),
        "xla": lambda: reference.cat_pad,
        "mosaic_tpu": lambda: _mosaic_tpu(x, target),
    }
    return _run(x, cache, pairs, select("causal_cat_pad", back_ends, implementation))


@functools.partial(jax.jit, static_argnums=(2, 3))
def _run(x: jax.Array, cache: jax.Array | None, padding: reference.Padding, cat_pad: CatPad) -> jax.Array:
    plain = functools.partial(reference.cat_pad, padding=padding)
    if cat_pad is reference.cat_pad:
        return plain(x, cache)
    return with_gradient_of(plain, opaque(functools.partial(cat_pad, padding=padding)), x, cache)


def _load(name: str, module: str, target: Target) -> CatPad:
    with guard(name, target, "to load its kernels"):
        return importlib.import_module(f"jaxvae.kernels.{module}").cat_pad


def _pairs(padding: Sequence[int | Sequence[int]]) -> reference.Padding:
    pairs = [tuple(p) if isinstance(p, Sequence) else (p, p if axis else 0) for axis, p in enumerate(padding)]
    if len(pairs) != 3 or any(len(pair) != 2 or min(pair) < 0 for pair in pairs):
        raise ValueError(
            f"padding={padding!r} must give time, height and width each a number or a pair (before, after), "
            "none negative, like (2, 1, 1)."
        )
    return tuple((before, after) for before, after in pairs)


def _require_floats(x: jax.Array) -> None:
    if x.dtype.name not in ("float32", "bfloat16", "float16") or not x.size:
        raise Declined(f"takes non-empty arrays of float32, bfloat16 or float16, not {x.dtype}{list(x.shape)}")


def _mosaic_gpu(x: jax.Array, target: Target) -> CatPad:
    require_mosaic_gpu(target)
    _require_floats(x)
    if x.shape[4] * x.dtype.itemsize % 16:
        raise Declined(f"needs a multiple of 16 bytes per pixel, not {x.shape[4]} channels of {x.dtype}")
    return _load("mosaic_gpu", "cat_pad.mosaic_gpu", target)


def _triton(x: jax.Array, target: Target) -> CatPad:
    _require_floats(x)
    if x.shape[4] > MAX_CHANNELS:
        raise Declined(f"takes at most {MAX_CHANNELS} channels, not {x.shape[4]}")
    require_usable(TRITON, target, x.dtype)
    return _load("triton", "conv.triton.prologue", target)


def _mosaic_tpu(x: jax.Array, target: Target) -> CatPad:
    if target.platform != "tpu":
        raise Declined(f"needs a TPU, not a {target.platform.upper()}")
    _require_floats(x)
    if x.dtype.name == "float16":
        raise Declined("takes float32 or bfloat16, not float16")
    return _load("mosaic_tpu", "cat_pad.mosaic_tpu", target)
