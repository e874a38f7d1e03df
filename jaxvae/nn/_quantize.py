"""Vector quantisation."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxvae.nn._layer import Layer, State, Step, Video, check_channels


def nearest_code(x: jax.Array, codebook: jax.Array) -> jax.Array:
    """Returns the index of the row of `codebook` that is nearest to each vector along the last axis of `x`.

    Distances are taken in true float32 or wider, since rounding them would choose other codes.

    Examples:
        >>> nn.nearest_code(jnp.array([[0.9], [0.2]]), jnp.array([[0.0], [1.0]])).tolist()
        [1, 0]
    """
    wide = jnp.promote_types(x.dtype, jnp.float32)
    x, codebook = x.astype(wide), codebook.astype(wide)
    products = jnp.einsum("...c,kc->...k", x, codebook, precision="highest")
    return jnp.argmin(jax.lax.broadcast_to_rank(jnp.square(codebook).sum(-1), x.ndim) - 2 * products, -1)


class VectorQuantizer(Layer):
    """Replaces each position by the nearest row of the codebook `.embedding`. Gradients pass straight through to `x`.

    To train the codebook, put a loss on `embedding(indices(x))`.

    Args:
        num_codes: The rows of the codebook.
        features: The number of channels.
        param_dtype: The dtype of the stored weights.
        rngs: The random streams that initialise them.

    Examples:
        >>> quantizer = nn.VectorQuantizer(16, 4, rngs=nnx.Rngs(0))
        >>> quantizer(jnp.ones((1, 6, 5, 4))).shape, quantizer.indices(jnp.ones((1, 6, 5, 4))).shape
        ((1, 6, 5, 4), (1, 6, 5))
    """

    def __init__(self, num_codes: int, features: int, *, param_dtype: DTypeLike = jnp.float32, rngs: nnx.Rngs) -> None:
        self.embedding = nnx.Embed(num_codes, features, param_dtype=param_dtype, rngs=rngs)

    def indices(self, x: jax.Array) -> jax.Array:
        """Returns the index of each position's code."""
        check_channels(self, x, self.embedding.features)
        return nearest_code(x, self.embedding.embedding[...])

    def advance(self, x: Video, state: State, step: Step) -> tuple[Video, State]:
        codes = self.embedding(self.indices(x)).astype(x.dtype)
        return jax.lax.stop_gradient(codes) + (x - jax.lax.stop_gradient(x)), None
