"""RMS norm and group norm. Each can end in a SiLU, so that norm and activation take one pass over memory."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike

from jaxvae.kernels.conv.fusion_hints import (
    Affine,
    FusionHints,
    Modulation,
    Moments,
    PerChannel,
    Rescaled,
    known_moments,
    lengths,
)
from jaxvae.kernels.norm import Norm
from jaxvae.nn._layer import (
    Activations,
    FusedLayer,
    Layer,
    Prologue,
    State,
    Step,
    Video,
    add_shortcut,
    as_float,
    check_channels,
)
from jaxvae.parallel.mesh import HEIGHT, TIME, WIDTH, constrain, settings
from jaxvae.parallel.windows import centre


class RMSNorm(Layer):
    """Divides each position by its root mean square over channels, in float32 or wider.

    In a `Chain`, the convolution on either side may absorb this layer.

    Args:
        num_features: The number of channels.
        epsilon: What is added to the mean square. With 0, the position's L2 norm is floored at 1e-12 instead, as in
            `torch.nn.functional.normalize`.
        use_scale: Whether to multiply by a learned `.scale` for each channel.
        silu: Whether to apply SiLU to the result.
        param_dtype: The dtype of the stored weights.
        rngs: Unused, and accepted as in Flax's norms.

    Examples:
        >>> nn.RMSNorm(2)(jnp.full((1, 1, 1, 2), 5.0)).round(3).ravel().tolist()
        [1.0, 1.0]
    """

    def __init__(
        self,
        num_features: int,
        *,
        epsilon: float = 0.0,
        use_scale: bool = True,
        silu: bool = False,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        self.num_features = num_features
        self._norm = Norm(epsilon=epsilon, silu=silu)
        self.scale = nnx.Param(jnp.ones(num_features, param_dtype)) if use_scale else None

    @property
    def _gain(self) -> jax.Array:
        return jnp.ones(self.num_features, jnp.float32) if self.scale is None else self.scale[...]

    def advance(self, x: Video, state: State, step: Step) -> tuple[Video, State]:
        check_channels(self, x, self.num_features)
        return self._norm(as_float(x), self._gain), None


class Normalized(NamedTuple):
    """A group norm's result before its activation, with any fusion hints that the next layer's kernel can use."""

    y: Video
    """The result, in float32 or wider."""
    source: Affine | None = None
    peaks: PerChannel | None = None
    """Bounds on each channel's magnitude."""

    def activations(self, dtype: DTypeLike, *, silu: bool, residual: jax.Array | None, step: Step) -> Activations:
        y = (jax.nn.silu(self.y) if silu else self.y).astype(dtype)
        if self.source is None or self.peaks is None or residual is not None:
            return Activations(add_shortcut(y, residual, step))
        hints = FusionHints(dataclasses.replace(self.source, silu=silu), bound=lengths(self.peaks))
        return Activations(y, hints=lax.stop_gradient(hints))


class GroupNorm(FusedLayer):
    """Normalises each sample's groups of channels over all its positions, and all the frames that it is given.

    The statistics span every device, leave out the padding of uneven shards, and stay accurate when the mean dwarfs the
    spread.

    Args:
        num_features: The number of channels.
        num_groups: The number of groups, which must divide it.
        epsilon: What is added to the variance.
        silu: Whether to apply SiLU to the result.
        per_frame: Whether each frame has statistics of its own, which lets a clip be streamed.
        param_dtype: The dtype of the stored weights.
        rngs: Unused, and accepted as in Flax's norms.

    Examples:
        >>> video = jnp.array([0.0, 2.0, 10.0, 30.0]).reshape(1, 2, 1, 2, 1)
        >>> nn.GroupNorm(1, 1, per_frame=True)(video).round(3).ravel().tolist()
        [-1.0, 1.0, -1.0, 1.0]
    """

    def __init__(
        self,
        num_features: int,
        num_groups: int = 32,
        *,
        epsilon: float = 1e-6,
        silu: bool = False,
        per_frame: bool = False,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        if num_groups < 1 or num_features % num_groups:
            raise ValueError(f"num_groups={num_groups} must divide num_features={num_features}.")
        self.num_features, self.num_groups, self.epsilon, self.silu = num_features, num_groups, epsilon, silu
        self.per_frame = per_frame
        self.scale = nnx.Param(jnp.ones(num_features, param_dtype))
        self.bias = nnx.Param(jnp.zeros(num_features, param_dtype))

    def _prologue(self) -> Prologue:
        return Prologue(needs_moments=not self.per_frame)

    def _fused(
        self, inputs: Activations, state: State, step: Step, following: Prologue, residual: jax.Array | None
    ) -> tuple[Activations, State]:
        x = as_float(inputs.raw)
        normalized = self._normalize(x, inputs.hints)
        return normalized.activations(x.dtype, silu=self.silu, residual=residual, step=step), None

    def _stream_refusal(self) -> str | None:
        if self.per_frame:
            return None
        return "its statistics span all the frames of a clip. If each frame is to have its own, pass per_frame=True"

    def _normalize(self, x: Video, hints: FusionHints) -> Normalized:
        """Normalises `x`, by its moments if the layer before has computed them."""
        check_channels(self, x, self.num_features)
        wide, moments, source = jnp.promote_types(x.dtype, jnp.float32), hints.moments, hints.source
        x = constrain(x)
        pooled = (HEIGHT, WIDTH) if self.per_frame else (TIME, HEIGHT, WIDTH)
        count = math.prod(x.shape[d] for d in pooled)
        scale, bias = (lax.broadcast_to_rank(p[...].astype(wide), 5) for p in (self.scale, self.bias))

        def over_groups(y: jax.Array) -> jax.Array:
            groups = y.reshape(*y.shape[:-1], self.num_groups, self.num_features // self.num_groups)
            return jnp.broadcast_to(groups.mean(-1, keepdims=True), groups.shape).reshape(y.shape)

        def offset_and_factor(moments: Moments) -> tuple[jax.Array, jax.Array]:
            offset, mean_square = over_groups(jnp.stack([moments.sums, moments.squares])) / count
            variance = jnp.maximum(mean_square - offset * offset, 0)
            return offset, lax.rsqrt(variance + self.epsilon) * scale

        # Subtracting a first estimate of the mean is exact, and leaves numbers whose moments can be summed safely.
        if wide == x.dtype and moments is None:
            y = x - over_groups(lax.stop_gradient(x).sum(pooled, keepdims=True)) / count
            offset, factor = offset_and_factor(Moments.of(y, pooled))
            return Normalized((y - offset) * factor + bias)

        # Half-precision data has few digits to lose, so one position is estimate enough and one pass does. What a
        # convolution has just rounded has lost more to that rounding than plain sums in float32 can.
        if moments is None:
            estimate = over_groups(centre(lax.stop_gradient(x), pooled).astype(wide))
            moments = Moments.of(x.astype(wide) - estimate, pooled)
        else:
            estimate, moments = jnp.zeros((), wide), known_moments(x, moments)
        offset, factor = offset_and_factor(moments)
        mean = estimate + offset
        y = (x.astype(wide) - mean) * factor + bias
        peaks = (moments.peaks + jnp.abs(offset)) * jnp.abs(factor) + jnp.abs(bias)
        if factor.shape[TIME] > 1:  # Each frame's scale and shift are a modulation of one pixel for each device.
            shape = (*x.shape[:HEIGHT], *settings().layout.counts[HEIGHT:], x.shape[4])
            ones = jnp.ones((len(x), 1, 1, 1, x.shape[4]), wide)
            modulation = Modulation(jnp.broadcast_to(factor, shape), jnp.broadcast_to(bias - mean * factor, shape))
            return Normalized(y, Affine(x, ones, 0 * ones, modulation), peaks.max(TIME, keepdims=True))
        if isinstance(source, Rescaled):
            return Normalized(y, Affine(source.raw, source.scale * factor, bias - mean * factor), peaks)
        if isinstance(source, Affine) and not source.silu and source.modulation is None:  # The two steps make one.
            return Normalized(
                y, Affine(source.raw, source.scale * factor, (source.shift - mean) * factor + bias), peaks
            )
        return Normalized(y, Affine(x, factor, bias - mean * factor), peaks)
