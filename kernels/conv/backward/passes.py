"""The passes over memory, as functions of arrays."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxvae.compilation.target import Target
from jaxvae.compilation.triton_launch import launch
from jaxvae.kernels.conv.backward import pass_kernels
from jaxvae.kernels.conv.backward.forms import OCTET, NormForm, SpreadForm
from jaxvae.kernels.conv.fusion_hints import Video
from jaxvae.kernels.norm import Norm

Vector = Float[Array, " channels"]

_PROGRAMS_PER_CORE = 16


class Pulled(NamedTuple):
    """The gradients behind a norm."""

    x: Video
    gain: Vector | None
    rebuilt: Video | None
    """What the convolution multiplied, if that was asked for."""
    history: Video | None = None


def norm_gradient(
    target: Target,
    norm: Norm,
    x: Video,
    gain: Vector,
    cotangent: Video,
    *,
    history: Video | None = None,
    late: Video | None = None,
    direct: Video | None = None,
    rebuilds: bool = False,
) -> Pulled:
    """`cotangent` is that of `norm(x)`, `late` one more of its last frames, and `direct` one of `x` itself."""
    (batch, frames, height, width, channels), form = x.shape, NormForm(x.shape[4], 0, norm)
    optional = {"history": history if rebuilds else None, "late": late, "direct": direct}
    past, late_frames, direct_frames = (0 if video is None else video.shape[1] for video in optional.values())
    programs, steps = _share_out(target, batch, (past + frames) * math.ceil(height * width / form.block_pixels))
    arrays = {name: jnp.zeros(1, x.dtype) if video is None else video for name, video in optional.items()}
    arrays |= {"x": x, "gain": gain.astype(jnp.float32), "cotangent": cotangent}
    sizes = {"frames": frames, "pixels": height * width, "past": past, "steps": steps}
    sizes |= {"late_frames": late_frames, "direct_frames": direct_frames, "normed_frames": rebuilds * (past + frames)}
    outputs = {
        "gradient": jax.ShapeDtypeStruct(x.shape, x.dtype),
        "normed": jax.ShapeDtypeStruct((batch, past + frames, *x.shape[2:]) if rebuilds else (1,), x.dtype),
        "gain_sums": jax.ShapeDtypeStruct((batch * programs, channels), jnp.float32),
    }
    results = launch(pass_kernels.norm_gradient, target, (programs, batch), {**arrays, **sizes}, outputs, form=form)
    return Pulled(results["gradient"], results["gain_sums"].sum(0), results["normed"] if rebuilds else None)


def spread_tiles(target: Target, m: int, cotangent: Video, scale: jax.Array) -> Video:
    """The cotangents of Winograd's products, m + 2 for every m frames, times `scale` and in float16."""
    (batch, frames, *frame), form = cotangent.shape, SpreadForm(m)
    inputs: dict[str, Any] = {"cotangent": cotangent, "scale": scale.reshape(1), "octets": math.prod(frame) // OCTET}
    outputs = {"spread": jax.ShapeDtypeStruct((batch, frames // m * (m + 2), *frame), jnp.float16)}
    grid = math.ceil(math.prod(frame) / form.block), batch * frames // m
    return launch(pass_kernels.spread_tiles, target, grid, inputs, outputs, form=form)["spread"]


def gather_tiles(
    target: Target,
    form: NormForm,
    x: Video,
    gain: Vector | None,
    products: Video,
    product_scale: Vector,
    *,
    history: Video,
    late: Video | None,
    range_scale: jax.Array | None,
) -> Pulled:
    """Given a `range_scale`, it also rebuilds Winograd's transformed inputs, times that and in float16."""
    (batch, frames, height, width, channels), rebuilds = x.shape, range_scale is not None
    programs, steps = _share_out(target, batch, math.ceil(height * width / form.block_pixels))
    arrays = {"x": x, "products": products, "product_scale": product_scale}
    # Were the history kept without need, the forward pass could not update it in place.
    arrays["history"] = history if rebuilds else jnp.zeros(1, history.dtype)
    arrays["gain"] = product_scale if gain is None else gain.astype(jnp.float32)
    arrays["late"] = jnp.zeros(1, x.dtype) if late is None else late
    arrays["range_scale"] = product_scale if range_scale is None else range_scale.reshape(1)
    sizes = {"tiles": frames // form.m, "pixels": height * width, "late_frames": 0 if late is None else 2}
    sizes |= {"rebuilds": int(rebuilds), "steps": steps}
    outputs = {
        "gradient": jax.ShapeDtypeStruct(x.shape, x.dtype),
        "history_gradient": jax.ShapeDtypeStruct(history.shape, history.dtype),
        "mixed": jax.ShapeDtypeStruct(products.shape if rebuilds else (1,), products.dtype),
        "gain_sums": jax.ShapeDtypeStruct((batch * programs, channels), jnp.float32),
    }
    results = launch(pass_kernels.gather_tiles, target, (programs, batch), {**arrays, **sizes}, outputs, form=form)
    mixed = results["mixed"] if rebuilds else None
    return Pulled(results["gradient"], results["gain_sums"].sum(0), mixed, results["history_gradient"])


def _share_out(target: Target, batch: int, blocks: int) -> tuple[int, int]:
    """The programs for each sample, and the steps that each takes. They are few, as each leaves a row of sums."""
    steps = math.ceil(blocks / math.ceil(_PROGRAMS_PER_CORE * target.cores / batch))
    return math.ceil(blocks / steps), steps
