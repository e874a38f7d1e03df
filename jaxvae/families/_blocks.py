"""The blocks that all families share. They differ in the convolution and the norm that they are made of."""

import dataclasses
from collections.abc import Callable

from jaxvae.nn import Chain, Layer, Residual


@dataclasses.dataclass(frozen=True)
class Blocks:
    conv: Callable[[int, int, int], Layer]
    """Makes a convolution from its input width, output width and kernel size."""
    norm: Callable[[int], Layer]
    """Makes a norm that ends in a SiLU from its width."""

    def residual(self, before: int, width: int) -> Residual:
        return Residual(
            norm1=self.norm(before),
            conv1=self.conv(before, width, 3),
            norm2=self.norm(width),
            conv2=self.conv(width, width, 3),
            shortcut=None if before == width else self.conv(before, width, 1),
        )

    def residuals(self, before: int, width: int, count: int) -> list[Residual]:
        return [self.residual(width if i else before, width) for i in range(count)]

    def middle(self, width: int, attention: Layer | None) -> Chain:
        first, second = self.residuals(width, width, 2)
        return Chain(resnets_0=first, attentions_0=attention, resnets_1=second)
