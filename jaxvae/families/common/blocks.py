"""The blocks that all families share. They differ in the convolution and the norm that they are made of."""

import dataclasses
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp

from jaxvae.families.common.names import Substitutions
from jaxvae.nn import Chain, Layer, Residual

BLOCK_PATHS: Substitutions = (
    (r"^(?:encoder|decoder)\.((?:post_)?quant_conv)\.", r"\1."),
    (r"\.(resnets|attentions)_(\d+)\.", r".\1.\2."),
    (r"\.shortcut\.", ".conv_shortcut."),
)
"""Where diffusers' names for these blocks differ from their attributes."""

GAMMA = (r"(\.norm\w*)\.weight$", r"\1.gamma")
"""The rule for norms that call their gain so."""

ACTIVATIONS: Mapping[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "relu": jax.nn.relu,
    "mish": jax.nn.mish,
    "gelu": lambda x: jax.nn.gelu(x, approximate=False),
}
"""By the names that diffusers' configs give them."""


def swiglu(x: jax.Array) -> jax.Array:
    """The first half of the channels, gated by the second, with a single rounding."""
    value, gate = jnp.split(x.astype(jnp.promote_types(x.dtype, jnp.float32)), 2, -1)
    return (value * jax.nn.silu(gate)).astype(x.dtype)


def wrapped_convs(*others: str) -> tuple[str, str]:
    """The rule for convolutions that diffusers keeps inside a module that pads for them: the usual, and `others`."""
    names = "|".join(("conv_in", "conv_out", "conv1", "conv2", *others))
    return rf"\.({names})\.(weight|bias)$", r".\1.conv.\2"


@dataclasses.dataclass(frozen=True)
class Blocks:
    conv: Callable[[int, int, int], Layer]
    """Makes a convolution from its input width, output width and kernel size."""
    norm: Callable[[int], Layer]
    """Makes a norm that ends in a SiLU from its width."""
    inner_norm: Callable[[int], Layer] | None = None
    """Makes the norms of a residual block, if they are not `norm`'s."""
    activation: Callable[[jax.Array], jax.Array] | None = None
    """Follows each of those, if it ends in no SiLU."""

    def residual(self, before: int, width: int) -> Residual:
        norm = self.inner_norm or self.norm
        return Residual(
            norm1=norm(before),
            act1=self.activation,
            conv1=self.conv(before, width, 3),
            norm2=norm(width),
            act2=self.activation,
            conv2=self.conv(width, width, 3),
            shortcut=None if before == width else self.conv(before, width, 1),
        )

    def residuals(self, before: int, width: int, count: int) -> list[Residual]:
        return [self.residual(width if i else before, width) for i in range(count)]

    def middle(self, width: int, attention: Layer | None) -> Chain:
        first, second = self.residuals(width, width, 2)
        return Chain(resnets_0=first, attentions_0=attention, resnets_1=second)
