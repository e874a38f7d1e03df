"""The default loss, and the patch discriminator."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping
from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32

from jaxvae.metrics import LPIPS, map_frames
from jaxvae.models import Posterior

_WIDTHS, _STRIDES = (64, 128, 256, 512), (2, 2, 2, 1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Reconstruction:
    """A batch's round trip, as a loss gets it. The pixels have the same five axes for an image model too.

    Attributes:
        original: The pixels that went in, in [-1, 1].
        decoded: The pixels that came out. They are clamped only if the model does that.
        posterior: What the encoder gave, with the model's own axes.
        latents: The sample of it that was decoded.
    """

    original: Float32[Array, "batch time height width colours"]
    decoded: Float32[Array, "batch time height width colours"]
    posterior: Posterior
    latents: Float[Array, "samples *time rows columns channels"]


Loss = Callable[[Reconstruction], Array | Mapping[str, Array]]


class ReconstructionLoss(nnx.Module):
    """The loss that `finetune` uses by default. A loss of your own can hold one, and add terms to its result.

    Args:
        pixel_loss: The mean absolute error, or the mean squared error.
        lpips: The perceptual distance, or None to leave it out. It sees RGB, without alpha.
        lpips_weight: Its weight.
        kl_weight: The weight of the mean divergence of a latent from the standard normal. A model that gives no
            distribution has none.
        remat: Whether to recompute VGG's activations in the backward pass.
    """

    def __init__(
        self,
        pixel_loss: Literal["l1", "l2"] = "l1",
        lpips: LPIPS | None = None,
        *,
        lpips_weight: float = 1.0,
        kl_weight: float = 0.0,
        remat: bool = False,
    ) -> None:
        if pixel_loss not in ("l1", "l2"):
            raise ValueError(f"pixel_loss={pixel_loss!r} must be 'l1' or 'l2'")
        self.pixel_loss, self.lpips, self.remat = pixel_loss, lpips, remat
        self.lpips_weight, self.kl_weight = lpips_weight, kl_weight

    def __call__(self, batch: Reconstruction) -> dict[str, Array]:
        """Returns the weighted terms by name."""
        error = batch.decoded - batch.original
        terms: dict[str, Array] = {self.pixel_loss: (jnp.abs if self.pixel_loss == "l1" else jnp.square)(error).mean()}
        if self.lpips is not None:
            distance = jax.checkpoint(LPIPS.__call__) if self.remat else LPIPS.__call__
            distances = distance(self.lpips, batch.decoded[..., :3], batch.original[..., :3])
            terms["lpips"] = self.lpips_weight * distances.mean()
        if self.kl_weight:
            divergence = batch.posterior.kl().sum() / batch.latents.size
            terms["kl"] = self.kl_weight * jnp.where(jnp.isinf(divergence), 0, divergence)
        return terms


class Discriminator(nnx.Module):
    """Gives a logit for each patch of each frame, which is high where it looks real (Isola et al., 2017).

    It has group norms in place of batch norms, so that a frame's logits depend on neither the batch nor the mesh.
    """

    def __init__(self, channels: int, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        def conv(before: int, width: int, stride: int) -> nnx.Conv:
            initial = nnx.initializers.normal(0.02)
            return nnx.Conv(before, width, (4, 4), stride, dtype=dtype, kernel_init=initial, rngs=rngs)

        layers = zip(itertools.pairwise((channels, *_WIDTHS)), _STRIDES, strict=True)
        self.convs = nnx.List([conv(before, width, stride) for (before, width), stride in layers])
        self.norms = nnx.List([nnx.GroupNorm(width, 32, dtype=dtype, rngs=rngs) for width in _WIDTHS[1:]])
        self.head = conv(_WIDTHS[-1], 1, 1)

    def __call__(self, pixels: Array) -> Array:
        return map_frames(_logits, self, pixels)


def _logits(network: Discriminator, frames: Array) -> Array:
    first, *others = network.convs
    x = nnx.leaky_relu(first(frames), 0.2)
    for conv, norm in zip(others, network.norms, strict=True):
        x = nnx.leaky_relu(norm(conv(x)), 0.2)
    return network.head(x).astype(jnp.float32)


def hinge_loss(network: Discriminator, real: Array, fake: Array) -> Array:
    return (nnx.relu(1 - network(real)).mean() + nnx.relu(1 + network(fake)).mean()) / 2
