"""Norms whose scale and shift come from `Step.condition`. Each ends in a SiLU and rounds once."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from flax import nnx

from jaxvae.kernels.conv.fusion_hints import FusionHints, Modulation, lengths
from jaxvae.kernels.norm import Norm
from jaxvae.nn._layer import Activations, FusedLayer, Prologue, State, Step, add_shortcut
from jaxvae.nn._norm import GroupNorm, Normalized
from jaxvae.nn._resize import Upsample
from jaxvae.parallel.mesh import HEIGHT, TIME, WIDTH, constrain, settings
from jaxvae.parallel.windows import take


class ModulatedRMSNorm(FusedLayer):
    """Computes `silu(rms_norm(x) * (1 + scale) + shift)`.

    The condition is (batch, rows, channels): the shift is row `2 * index`, and the scale the row after it.
    """

    def __init__(self, index: int, *, epsilon: float) -> None:
        self.index, self._norm = index, Norm(epsilon=epsilon)

    def _fused(
        self, inputs: Activations, state: State, step: Step, following: Prologue, residual: jax.Array | None
    ) -> tuple[Activations, State]:
        x = inputs.raw
        y = x.astype(jnp.promote_types(x.dtype, jnp.float32))
        shift, scale = (step.condition[:, None, None, None, 2 * self.index + row].astype(y.dtype) for row in (0, 1))
        y = jax.nn.silu(y * self._norm.inverse_rms(y)[..., None] * (1 + scale) + shift).astype(x.dtype)
        if residual is not None or x.dtype == shift.dtype:
            return Activations(add_shortcut(y, residual, step)), None
        bound = math.sqrt(x.shape[-1]) * jnp.abs(1 + scale).max(-1, keepdims=True) + lengths(shift)
        return Activations(y, hints=FusionHints(bound=jax.lax.stop_gradient(bound))), None


class SpatialNorm(FusedLayer):
    """Computes `silu(group_norm(x) * conv_y(z) + conv_b(z))`, where the condition `z` is repeated to the size of `x`.

    The projections commute with the repeats, so they run on the small video, and what is left of the resizing is
    a broadcast inside the norm's one pass over `x`.
    """

    def __init__(self, num_features: int, condition_features: int, num_groups: int, *, rngs: nnx.Rngs) -> None:
        self.norm_layer = GroupNorm(num_features, num_groups)
        self.conv_y = nnx.Linear(condition_features, num_features, rngs=rngs)
        self.conv_b = nnx.Linear(condition_features, num_features, rngs=rngs)

    def _prologue(self) -> Prologue:
        return self.norm_layer._prologue()

    def _fused(
        self, inputs: Activations, state: State, step: Step, following: Prologue, residual: jax.Array | None
    ) -> tuple[Activations, State]:
        x = inputs.raw
        y, source, peaks = self.norm_layer._normalize(x, inputs.hints)
        z, enlarge = _aligned(step.condition, x.shape)
        modulation = Modulation(
            *(constrain(projection(z).astype(x.dtype)) for projection in (self.conv_y, self.conv_b))
        )
        scale, shift = (enlarge.advance(part, None, step)[0].astype(y.dtype) for part in modulation)
        if source is not None and peaks is not None:
            largest = [jnp.abs(part).max((TIME, HEIGHT, WIDTH), keepdims=True) for part in modulation]
            source, peaks = dataclasses.replace(source, modulation=modulation), peaks * largest[0] + largest[1]
        normalized = Normalized(y * scale + shift, source, peaks)
        return normalized.activations(x.dtype, silu=True, residual=residual, step=step), None


def _aligned(z: jax.Array, shape: tuple[int, ...]) -> tuple[jax.Array, Upsample]:
    """Resizes `z` in time, and in space until each device can do the rest alone. Also returns a layer for the rest."""
    lone = shape[TIME] % 2  # Of an odd number of frames, the first comes from the first of `z` and is its only one.
    later = range(shape[TIME] - lone)
    rows = {TIME: [0] * lone + [lone + frame * (z.shape[TIME] - lone) // len(later) for frame in later]}
    block, rest = settings().layout.block(shape), []
    for dimension in (HEIGHT, WIDTH):
        factor = shape[dimension] // z.shape[dimension]
        rest.append(math.gcd(factor, block[dimension]))
        rows[dimension] = [row // factor for row in range(0, shape[dimension], rest[-1])]
    for dimension, wanted in rows.items():
        z = z if len(wanted) == z.shape[dimension] else take(z, dimension, wanted)
    return z, Upsample(rest)
