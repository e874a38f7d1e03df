"""Weightless changes of width, for shortcuts."""

import math

import jax
import jax.numpy as jnp

from jaxvae.nn._layer import Layer, State, Step


class _ToWidth(Layer):
    def __init__(self, out_features: int) -> None:
        self.out_features = out_features

    def _ratio(self, wide: int, narrow: int) -> int:
        if wide % narrow:
            raise ValueError(
                f"A weightless shortcut cannot join widths of {narrow} and {wide}: the first must divide the second. "
                "Check the widths in the model's config."
            )
        return wide // narrow


class AverageChannels(_ToWidth):
    """`a b c d` to `(a+b)/2 (c+d)/2`."""

    def advance(self, x: jax.Array, state: State, step: Step) -> tuple[jax.Array, State]:
        return x.reshape(*x.shape[:4], self.out_features, self._ratio(x.shape[4], self.out_features)).mean(5), None


class RepeatChannels(_ToWidth):
    """`a b` to `a a b b`."""

    def advance(self, x: jax.Array, state: State, step: Step) -> tuple[jax.Array, State]:
        return x.repeat(self._ratio(self.out_features, x.shape[4]), 4), None


class TileChannels(_ToWidth):
    """`a b` to `a b a b`, cut off at `out_features`."""

    def advance(self, x: jax.Array, state: State, step: Step) -> tuple[jax.Array, State]:
        return jnp.tile(x, (1, 1, 1, 1, math.ceil(self.out_features / x.shape[4])))[..., : self.out_features], None
