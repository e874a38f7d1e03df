"""The blocks that all families share. They differ in the convolution and the norm that they are made of."""

import dataclasses
from collections.abc import Callable, Mapping

import jax
from flax import nnx

from jaxvae.families.common.checkpoint import Substitutions
from jaxvae.nn import Chain, Conv, Layer, Residual, State, Step
from jaxvae.parallel.mesh import TIME
from jaxvae.parallel.windows import take
from jaxvae.runtime.frames import FixedClips

BLOCK_PATHS: Substitutions = (
    (r"^(?:encoder|decoder)\.((?:post_)?quant_conv)\.", r"\1."),
    (r"\.(resnets|attentions)_(\d+)\.", r".\1.\2."),
    (r"\.shortcut\.", ".conv_shortcut."),
)
"""Where diffusers' names for these blocks differ from their attributes."""

GAMMA = (r"(\.norm\w*)\.weight$", r"\1.gamma")
"""The rule for norms whose gain is called gamma in checkpoints."""

ACTIVATIONS: Mapping[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "relu": jax.nn.relu,
    "mish": jax.nn.mish,
    "gelu": lambda x: jax.nn.gelu(x, approximate=False),
}
"""The activations, by the names that diffusers' configs give them."""


def wrapped_convs(*others: str) -> tuple[str, str]:
    """Returns the rule for convolutions that diffusers wraps in a module that pads: the usual ones, and `others`."""
    names = "|".join(("conv_in", "conv_out", "conv1", "conv2", *others))
    return rf"\.({names})\.(weight|bias)$", r".\1.conv.\2"


def picture_conv(rngs: nnx.Rngs) -> Callable[[int, int, int], Conv]:
    """Returns a `Blocks.conv` that makes 2-D convolutions."""
    return lambda in_width, width, size: Conv(in_width, width, (size, size), rngs=rngs)


def halving_conv(width: int, rngs: nnx.Rngs) -> Conv:
    """Returns Stable Diffusion's downsampler, which pads only below and to the right."""
    return Conv(width, width, (3, 3), 2, padding=((0, 1), (0, 1)), rngs=rngs)


@dataclasses.dataclass(frozen=True)
class Blocks:
    """Makes residual and middle blocks out of one family's convolution and norm."""

    conv: Callable[[int, int, int], Layer]
    """Makes a convolution from its input width, output width and kernel size."""
    norm: Callable[[int], Layer]
    """Makes a norm that ends in a SiLU from its width."""
    inner_norm: Callable[[int], Layer] | None = None
    """Makes the norms of a residual block, if they are not `norm`'s."""
    activation: Callable[[jax.Array], jax.Array] | None = None
    """The activation after each of those, if it ends in no SiLU."""

    def residual(self, in_width: int, width: int) -> Residual:
        norm = self.inner_norm or self.norm
        return Residual(
            norm1=norm(in_width),
            act1=self.activation,
            conv1=self.conv(in_width, width, 3),
            norm2=norm(width),
            act2=self.activation,
            conv2=self.conv(width, width, 3),
            shortcut=None if in_width == width else self.conv(in_width, width, 1),
        )

    def residuals(self, in_width: int, width: int, count: int) -> list[Residual]:
        return [self.residual(width if i else in_width, width) for i in range(count)]

    def middle(self, width: int, attention: Layer | None) -> Chain:
        first, second = self.residuals(width, width, 2)
        return Chain(resnets_0=first, attentions_0=attention, resnets_1=second)


class DropLeadIns(Layer):
    """Drops the spare frames at the start of each fixed clip, whose first latent stands for one frame only."""

    def __init__(self, clips: FixedClips) -> None:
        self.period, self.spare = clips.latents * clips.ratio, clips.ratio - 1

    def advance(self, x: jax.Array, state: State, step: Step) -> tuple[jax.Array, State]:
        return take(x, TIME, [frame for frame in range(x.shape[TIME]) if frame % self.period >= self.spare]), None
