"""LTX's timestep conditioning: each stage embeds the timestep, and each block adds its own table to that."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxvae.nn import Activations, Chain, Residual, State, Step

_FREQUENCIES = 128


class TimedStage(Chain):
    """A chain whose layers are conditioned on an embedding of the timestep, (batch, rows, width)."""

    def __init__(self, rows: int, width: int, rngs: nnx.Rngs, /, **layers: Any) -> None:
        super().__init__(**layers)
        self.rows = rows
        self.linear_1 = nnx.Linear(2 * _FREQUENCIES, rows * width, rngs=rngs)
        self.linear_2 = nnx.Linear(rows * width, rows * width, rngs=rngs)

    def _fused(self, activations: Activations, state: State, step: Step, *ending: Any) -> tuple[Activations, State]:
        frequencies = jnp.exp(-math.log(10_000) * jnp.arange(_FREQUENCIES, dtype=jnp.float32) / _FREQUENCIES)
        angles = jnp.outer(step.condition, frequencies)
        waves = jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], 1)
        embedding = self.linear_2(jax.nn.silu(self.linear_1(waves))).reshape(len(waves), self.rows, -1)
        return super()._fused(activations, state, dataclasses.replace(step, condition=embedding), *ending)


class TimedBlock(Chain):
    """A chain whose layers are conditioned on its stage's embedding plus a table of its own."""

    def __init__(self, rows: int, width: int, rngs: nnx.Rngs, /, **layers: Any) -> None:
        super().__init__(**layers)
        self.scale_shift_table = nnx.Param(jax.random.normal(rngs.params(), (rows, width)) / math.sqrt(width))

    def _fused(self, activations: Activations, state: State, step: Step, *ending: Any) -> tuple[Activations, State]:
        condition = step.condition + self.scale_shift_table[...][None].astype(step.condition.dtype)
        return super()._fused(activations, state, dataclasses.replace(step, condition=condition), *ending)


class TimedResidual(TimedBlock, Residual):
    pass
