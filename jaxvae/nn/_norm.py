"""Norms. Each can end in a SiLU, so that norm and activation are one pass over memory."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from jaxvae.kernels.norm import Norm
from jaxvae.nn.layer import Layer, State, Step, check_channels
from jaxvae.parallel.mesh import constrain
from jaxvae.parallel.windows import centre


class RMSNorm(Layer):
    """Divides each position by its root mean square over channels, in float32 or wider.

    With `epsilon=0`, the default, the position's L2 norm is floored at 1e-12 instead, as in
    `torch.nn.functional.normalize`. In a `Chain`, the convolution on either side may absorb this layer.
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

    def advance(self, x: jax.Array, state: State, step: Step) -> tuple[jax.Array, State]:
        check_channels(self, x, self.num_features)
        return self._norm(x, self._gain), None


class GroupNorm(Layer):
    """Normalises each sample's groups of channels over all its positions, and all the frames that it is given.

    The statistics span every device, leave filler out, and stay accurate when the mean dwarfs the spread.
    """

    def __init__(
        self,
        num_features: int,
        num_groups: int = 32,
        *,
        epsilon: float = 1e-6,
        silu: bool = False,
        param_dtype: Any = jnp.float32,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        if num_groups < 1 or num_features % num_groups:
            raise ValueError(f"num_groups={num_groups} must divide num_features={num_features}.")
        self.num_features, self.num_groups, self.epsilon, self.silu = num_features, num_groups, epsilon, silu
        self.scale = nnx.Param(jnp.ones(num_features, param_dtype))
        self.bias = nnx.Param(jnp.zeros(num_features, param_dtype))

    def advance(self, x: jax.Array, state: State, step: Step) -> tuple[jax.Array, State]:
        y = self._normalize(x)
        return (jax.nn.silu(y) if self.silu else y).astype(x.dtype), None

    def _normalize(self, x: jax.Array) -> jax.Array:
        """The scaled and shifted result, still in float32 or wider."""
        check_channels(self, x, self.num_features)
        wide = jnp.promote_types(x.dtype, jnp.float32)
        x = constrain(x)

        def group_mean(y: jax.Array) -> jax.Array:
            sums = y.sum((1, 2, 3)).reshape(len(y), self.num_groups, -1)
            means = sums.mean(2, keepdims=True) / math.prod(y.shape[1:4])
            return jnp.broadcast_to(means, sums.shape).reshape(len(y), 1, 1, 1, -1)

        # Subtracting a first estimate of the mean is exact, and leaves numbers whose moments can be summed safely.
        if wide == x.dtype:
            y = x - lax.stop_gradient(group_mean(x))
            y = y - group_mean(y)
            variance = group_mean(y * y)
        else:
            # Half-precision data has few digits to lose, so one position is estimate enough and one pass does.
            y = x.astype(wide) - group_mean(centre(lax.stop_gradient(x)).astype(wide))
            mean = group_mean(y)
            y, variance = y - mean, jnp.maximum(group_mean(y * y) - mean * mean, 0)
        scale, bias = (lax.broadcast_to_rank(p[...].astype(wide), 5) for p in (self.scale, self.bias))
        return y * (lax.rsqrt(variance + self.epsilon) * scale) + bias
