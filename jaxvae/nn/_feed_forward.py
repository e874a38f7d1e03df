"""The gated feed-forward block of a transformer."""

import math

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxvae.kernels.conv.pointwise import swiglu
from jaxvae.kernels.transformer.gated import gated_product, has_kernel
from jaxvae.nn._chain import Chain
from jaxvae.nn._conv import Conv
from jaxvae.nn._layer import NewVideo, State, Step, Video, arithmetic, check_channels, feed
from jaxvae.parallel.mesh import settings
from jaxvae.parallel.windows import pad_to_blocks, per_device, strip_padding


class SwiGLU(Chain):
    """Widens each position to a value and a gate, and projects `value * silu(gate)` back.

    The projections are the 1x1 convolutions `.layers[0]`, whose first `hidden_features` results are the value, and
    `.layers[2]`. On a Hopper GPU, in half precision, the first of them and the gating are one kernel.

    Args:
        features: The channels of the input and the result.
        hidden_features: The channels of the value, and of the gate.
        dtype: The dtype of the operands and the result; by default the input's.
        param_dtype: The dtype of the stored weights.
        rngs: The random streams that initialise them.

    Examples:
        >>> block = nn.Residual(nn.RMSNorm(8), nn.SwiGLU(8, 32, rngs=nnx.Rngs(0)))
        >>> block(jnp.ones((1, 3, 5, 4, 8))).shape
        (1, 3, 5, 4, 8)
    """

    layers: nnx.List

    def __init__(
        self,
        features: int,
        hidden_features: int,
        *,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        def projection(before: int, after: int) -> Conv:
            return Conv(before, after, (1, 1), dtype=dtype, param_dtype=param_dtype, rngs=rngs)

        super().__init__(projection(features, 2 * hidden_features), swiglu, projection(hidden_features, features))

    def advance(self, x: Video, state: State, step: Step) -> tuple[NewVideo, State]:
        up, _, down = self.layers
        gated = _by_kernel(up, x) if type(up) is Conv else None  # A layer in its place, such as LoRA, may do more.
        y, _ = super().advance(x, None, step) if gated is None else feed(down, gated, None, step)
        return y, None


def _by_kernel(up: Conv, x: Video) -> Video | None:
    """Returns `swiglu(up(x))`, or None if no kernel takes it."""
    check_channels(up, x, up.in_features)
    (dtype, _), target = arithmetic(up.dtype, x, up.kernel.dtype), settings().target
    tokens = math.prod(settings().layout.block(x.shape)[:4])
    if up.bias is None or not has_kernel(tokens, up.kernel.shape[2:], dtype, target, settings().implementation):
        return None

    def local(block: Video, matrix: jax.Array, bias: jax.Array) -> Video:
        return gated_product(block.reshape(tokens, -1), matrix, bias, target).reshape(*block.shape[:4], -1)

    matrix = up.kernel[...].reshape(up.in_features, -1).astype(dtype)
    return strip_padding(per_device(local, pad_to_blocks(x.astype(dtype)), matrix, up.bias[...]), x.shape)
