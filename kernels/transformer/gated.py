"""The first half of a SwiGLU feed-forward block: a matrix product, one half of whose columns gates the other."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxvae.compilation.autodiff import differentiated_as, opaque, with_gradient_of
from jaxvae.compilation.target import Target
from jaxvae.kernels.conv import self_check
from jaxvae.kernels.conv.pointwise import swiglu
from jaxvae.kernels.table import GATED_PRODUCT

Tokens = Float[Array, "tokens channels"]
Matrix = Float[Array, "channels 2*hidden"]
Bias = Float[Array, " 2*hidden"]
Hidden = Float[Array, "tokens hidden"]


def has_kernel(
    tokens: int, shape: tuple[int, ...], dtype: DTypeLike, target: Target, implementation: str | None
) -> bool:
    """Returns whether `gated_product` takes so many tokens and a matrix of this shape."""
    fits = tokens >= 128 and tokens % 8 == 0 and shape[0] % 64 == 0 and shape[1] % 512 == 0
    return fits and jnp.dtype(dtype).itemsize == 2 and GATED_PRODUCT.is_usable(target, dtype, implementation)


def gated_product(x: Tokens, matrix: Matrix, bias: Bias, target: Target) -> Hidden:
    """Computes `swiglu(x @ matrix + bias)` without writing the product out, unless a derivative will need that."""
    from jaxvae.kernels.transformer.gated_hopper import by_kernel

    kernel = functools.partial(with_gradient_of, by_reference, opaque(functools.partial(by_kernel, target=target)))
    return differentiated_as(by_reference, kernel, x, matrix, bias)


def by_reference(x: Tokens, matrix: Matrix, bias: Bias) -> Hidden:
    return swiglu(x @ matrix + lax.broadcast_to_rank(bias, 2)).astype(x.dtype)


def trial(device: jax.Device) -> None:
    from jaxvae.kernels.transformer.gated_hopper import by_kernel

    rng, shapes = np.random.default_rng(0), ((2**12 + 8, 320), (320, 2048), (2048,))
    arrays = [rng.uniform(-0.5, 0.5, shape).astype(np.float16) for shape in shapes]
    both = functools.partial(by_kernel, target=Target.of(device)), by_reference
    self_check.compare("a gated product", *self_check.results(both, arrays, device))
