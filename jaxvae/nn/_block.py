"""A module that keeps its layers under any names, and still runs them as one chain."""

import jax

from jaxvae.nn._chain import Chain
from jaxvae.nn._layer import Activations, FusedLayer, Prologue, State, Step, fuses


class Block(FusedLayer):
    """A layer whose `chain` method arranges its attributes as a `Chain` or a `Residual`.

    It fuses and streams as that chain does, but its weights keep the attributes' names, in whatever order they run.

    Examples:
        >>> class Resnet(nn.Block):
        ...     def __init__(self, rngs):
        ...         self.conv = nn.Conv(4, 8, (3, 3), rngs=rngs)
        ...         self.skip = nn.Conv(4, 8, (1, 1), rngs=rngs)
        ...
        ...     def chain(self):
        ...         return nn.Residual(jax.nn.relu, self.conv, shortcut=self.skip)
        >>> Resnet(nnx.Rngs(0))(jnp.ones((1, 6, 5, 4))).shape
        (1, 6, 5, 8)
    """

    def chain(self) -> Chain:
        """Returns the layers in the order in which they run. It must make no weights."""
        raise NotImplementedError(f"{type(self).__name__} must define chain().")

    def _unwrapped(self) -> Chain:
        """Returns the chain with each block of one layer replaced by that layer, so that its neighbours can see it."""
        chain = self.chain()
        for index, layer in enumerate(chain.layers if chain._has_unnamed else ()):  # type: ignore[attr-defined]
            while isinstance(layer, Block) and fuses(layer) and type(inner := layer.chain()) is Chain:
                if inner._order != ("layers",) or len(inner.layers) != 1:  # type: ignore[attr-defined]
                    break
                layer = chain.layers[index] = inner.layers[0]  # type: ignore[attr-defined]
        return chain

    @property
    def _lag(self) -> int | None:
        return self.chain()._lag

    @property
    def _takes_anything(self) -> bool:
        return fuses(self)

    def _prologue(self) -> Prologue:
        return self._unwrapped()._prologue()

    def _fused(
        self, inputs: Activations, state: State, step: Step, following: Prologue, residual: jax.Array | None
    ) -> tuple[Activations, State]:
        return self._unwrapped()._fused(inputs, state, step, following, residual)
