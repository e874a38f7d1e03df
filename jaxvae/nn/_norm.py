"""Norms. Each can end in a SiLU, so that norm and activation are one pass over memory."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from jaxvae.kernels.norm import Norm
from jaxvae.nn.layer import Layer, State, Step, Video, as_float, check_channels
from jaxvae.parallel.mesh import HEIGHT, TIME, WIDTH, constrain
from jaxvae.parallel.windows import centre


class RMSNorm(Layer):
    """Divides each position by its root mean square over channels, in float32 or wider.

    With `epsilon=0`, the default, the position's L2 norm is floored at 1e-12 instead, as in
    `torch.nn.functional.normalize`. In a `Chain`, the convolution on either side may absorb this layer.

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
        param_dtype: Any = jnp.float32,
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


class GroupNorm(Layer):
    """Normalises each sample's groups of channels over all its positions, and all the frames that it is given.

    The statistics span every device, leave filler out, and stay accurate when the mean dwarfs the spread. With
    `per_frame`, each frame has statistics of its own, so that a clip can be streamed.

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
        param_dtype: Any = jnp.float32,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        if num_groups < 1 or num_features % num_groups:
            raise ValueError(f"num_groups={num_groups} must divide num_features={num_features}.")
        self.num_features, self.num_groups, self.epsilon, self.silu = num_features, num_groups, epsilon, silu
        self.per_frame = per_frame
        self.scale = nnx.Param(jnp.ones(num_features, param_dtype))
        self.bias = nnx.Param(jnp.zeros(num_features, param_dtype))

    def advance(self, x: Video, state: State, step: Step) -> tuple[Video, State]:
        x = as_float(x)
        y = self._normalize(x)
        return (jax.nn.silu(y) if self.silu else y).astype(x.dtype), None

    def _stream_refusal(self) -> str | None:
        if self.per_frame:
            return None
        return "its statistics span all the frames of a clip. If each frame is to have its own, pass per_frame=True"

    def _normalize(self, x: jax.Array) -> jax.Array:
        """The scaled and shifted result, still in float32 or wider."""
        check_channels(self, x, self.num_features)
        wide = jnp.promote_types(x.dtype, jnp.float32)
        x = constrain(x)
        pooled = (HEIGHT, WIDTH) if self.per_frame else (TIME, HEIGHT, WIDTH)

        def group_mean(y: jax.Array) -> jax.Array:
            sums = y.sum(pooled)
            groups = sums.reshape(*sums.shape[:-1], self.num_groups, self.num_features // self.num_groups)
            means = groups.mean(-1, keepdims=True) / math.prod(y.shape[d] for d in pooled)
            return jnp.expand_dims(jnp.broadcast_to(means, groups.shape).reshape(sums.shape), pooled)

        # Subtracting a first estimate of the mean is exact, and leaves numbers whose moments can be summed safely.
        if wide == x.dtype:
            y = x - lax.stop_gradient(group_mean(x))
            y = y - group_mean(y)
            variance = group_mean(y * y)
        else:
            # Half-precision data has few digits to lose, so one position is estimate enough and one pass does.
            y = x.astype(wide) - group_mean(centre(lax.stop_gradient(x), pooled).astype(wide))
            mean = group_mean(y)
            y, variance = y - mean, jnp.maximum(group_mean(y * y) - mean * mean, 0)
        scale, bias = (lax.broadcast_to_rank(p[...].astype(wide), 5) for p in (self.scale, self.bias))
        return y * (lax.rsqrt(variance + self.epsilon) * scale) + bias
