"""The gated feed-forward block of a transformer."""

import contextlib
import math

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike

from jaxvae.kernels.conv.pointwise import swiglu
from jaxvae.kernels.transformer.gated import gated_product, has_kernel
from jaxvae.nn._chain import Chain
from jaxvae.nn._conv import Conv
from jaxvae.nn._layer import INTERCEPTOR, Layer, NewVideo, State, Step, Video, arithmetic, check_channels, feed
from jaxvae.parallel.collectives import splitting_tokens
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
        (up, _, down), gated = self.layers, None
        if type(up) is Conv and up.bias is not None:  # A layer in its place, such as LoRA, may do more.
            check_channels(up, x, up.in_features)
            dtype, _ = arithmetic(up.dtype, x, up.kernel.dtype)
            gated = _by_kernel(x, up.kernel[...].reshape(up.in_features, -1), up.bias[...], dtype)
        y, _ = super().advance(x, None, step) if gated is None else feed(down, gated, None, step)
        return y, None


def swiglu_with(linear: nnx.Linear, *, gate_first: bool = False) -> Layer:
    """Returns a layer that splits the result of `linear` into a value and a gate, and gives `value * silu(gate)`.

    It is the first half of a `SwiGLU`, with the same kernel, for a model that keeps the projection under a name of its
    own. It takes arrays of any rank.

    Args:
        linear: The projection to both halves.
        gate_first: Whether the gate is the first half, and not the second.

    Examples:
        >>> nn.swiglu_with(nnx.Linear(8, 64, rngs=nnx.Rngs(0)))(jnp.ones((2, 5, 8))).shape
        (2, 5, 32)
    """
    if not isinstance(linear, nnx.Module):
        raise TypeError(f"swiglu_with needs a Flax layer, such as nnx.Linear, but got a {type(linear).__name__}.")
    if isinstance(linear, nnx.Linear) and linear.out_features % 2:
        raise ValueError(f"out_features={linear.out_features} must be even, to be split into a value and a gate.")
    return _GatedLinear(linear, gate_first)


class _GatedLinear(Layer):
    def __init__(self, linear: nnx.Linear, gate_first: bool) -> None:
        self.linear, self.gate_first = linear, gate_first

    def advance(self, x: jax.Array, state: State, step: Step) -> tuple[jax.Array, State]:
        linear = self.linear
        is_plain = type(linear) is nnx.Linear and linear.dot_general is lax.dot_general
        # A stream follows the frames through the code on any array but a video, and cannot see into a kernel.
        if is_plain and x.ndim > 1 and x.size and (x.ndim == 5 or INTERCEPTOR.value is None):
            matrix = linear.kernel[...]
            bias = jnp.zeros_like(matrix[0]) if linear.bias is None else linear.bias[...]
            dtype = linear.dtype or jnp.result_type(x, matrix, bias)
            video = x if x.ndim == 5 else x[:, None] if x.ndim == 4 else x.reshape(len(x), 1, -1, 1, x.shape[-1])
            with contextlib.nullcontext() if x.ndim in (4, 5) else splitting_tokens():
                y = _by_kernel(video, self._value_first(matrix), self._value_first(bias), dtype, pads=True)
            if y is not None:
                return y.reshape(*x.shape[:-1], -1), None
        return swiglu(self._value_first(linear(x))), None

    def _value_first(self, halves: jax.Array) -> jax.Array:
        return jnp.roll(halves, halves.shape[-1] // 2, -1) if self.gate_first else halves

    @property
    def _takes_anything(self) -> bool:
        return True

    def _check_rank(self, x: jax.Array) -> None:
        pass


def _by_kernel(x: Video, matrix: jax.Array, bias: jax.Array, dtype: DTypeLike, *, pads: bool = False) -> Video | None:
    """Returns `swiglu(x @ matrix + bias)`, or None if no kernel takes it. If it `pads`, the tokens need not be 8n."""
    tokens, target = math.prod(settings().layout.block(x.shape)[:4]), settings().target
    padding = -tokens % 8 if pads else 0
    if not has_kernel(tokens + padding, matrix.shape, dtype, target, settings().implementation):
        return None

    def local(block: Video, matrix: jax.Array, bias: jax.Array) -> Video:
        rows = jnp.pad(block.reshape(tokens, -1), ((0, padding), (0, 0))) if padding else block.reshape(tokens, -1)
        return gated_product(rows, matrix, bias, target)[:tokens].reshape(*block.shape[:4], -1)

    return strip_padding(per_device(local, pad_to_blocks(x.astype(dtype)), matrix.astype(dtype), bias), x.shape)
