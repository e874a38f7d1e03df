"""The distribution that an encoder returns."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import export
from jaxtyping import Array, Float, Float32, PRNGKeyArray


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Posterior:
    """A diagonal Gaussian over raw latents, channels-last. `logvar` is clamped to [-30, 20], as in diffusers.

    A model that gives no distribution has its latents in `mean`, and a `logvar` of minus infinity. This is a pytree.

    Attributes:
        mean: The mean of each latent.
        logvar: The logarithm of each latent's variance.
    """

    mean: Float[Array, "batch *time height width channels"]
    logvar: Float[Array, "batch *time height width channels"]

    @property
    def std(self) -> Float[Array, "batch *time height width channels"]:
        """The standard deviation of each latent."""
        return jnp.exp(0.5 * self.logvar.astype(jnp.float32)).astype(self.mean.dtype)

    def mode(self) -> Float[Array, "batch *time height width channels"]:
        """Returns the most likely latents, which are the mean."""
        return self.mean

    def sample(self, key: PRNGKeyArray) -> Float[Array, "batch *time height width channels"]:
        """Draws latents. The same key gives the same noise on any mesh."""
        noise = jax.random.normal(key, self.mean.shape, jnp.float32)
        return (self.mean + jnp.exp(0.5 * self.logvar.astype(jnp.float32)) * noise).astype(self.mean.dtype)

    def kl(self) -> Float32[Array, " batch"]:
        """Returns each sample's divergence from the standard normal, summed over its latents, in float32."""
        mean, logvar = self.mean.astype(jnp.float32), self.logvar.astype(jnp.float32)
        return 0.5 * (mean * mean + jnp.exp(logvar) - 1 - logvar).sum(tuple(range(1, mean.ndim)))


export.register_pytree_node_serialization(
    Posterior, serialized_name="jaxvae.Posterior", serialize_auxdata=lambda _: b"", deserialize_auxdata=lambda _: ()
)
