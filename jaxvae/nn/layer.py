"""What all layers share: they take a clip whole or chunk by chunk, and can be fused with their neighbours."""

import dataclasses
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jaxvae.parallel.mesh import Placement, has_settings, shard

if TYPE_CHECKING:
    from jaxvae.nn._norm import RMSNorm

State = Any
"""What a layer remembers between chunks: a pytree of videos, shaped like the layer. None at the start of a clip."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Step:
    """Where a chunk stands in its clip. The default is a whole clip."""

    first: bool = dataclasses.field(default=True, metadata={"static": True})
    last: bool = dataclasses.field(default=True, metadata={"static": True})
    condition: Any = None
    """Arrays for the layers that are conditioned on something, such as a timestep."""
    max_frames: int | None = dataclasses.field(default=None, metadata={"static": True})
    """The most frames that a layer which remembers them all, such as causal attention, will get in this clip."""


class Signal(NamedTuple):
    """What passes along a chain: a layer's result and, if it was fused in, that result after the next layer's norm."""

    raw: Any
    activated: jax.Array | None = None


class Opening(NamedTuple):
    """How a layer begins, for the layer before it: with which norm, and whether it needs its input unnormed too."""

    norm: "RMSNorm | None" = None
    needs_raw: bool = True
    kernel_shape: tuple[int, ...] | None = None
    """Of the convolution after that norm."""


class Layer(nnx.Module):
    """A layer on channels-last videos, (batch, time, height, width, channels). Subclasses define `advance`."""

    def __call__(self, x: jax.Array) -> jax.Array:
        """Applies the layer to a whole video, or to images (batch, height, width, channels)."""
        if x.ndim not in (4, 5):
            raise ValueError(
                f"{type(self).__name__} got shape {x.shape}, but takes (batch, time, height, width, channels) "
                "or (batch, height, width, channels)."
            )
        if not has_settings() and Placement.find(None, None, x).mesh is not None:
            return shard(self)(x)
        x = jnp.asarray(x)
        y, _ = self.advance(x if x.ndim == 5 else x[:, None], None, Step())
        if x.ndim == 4 and y.shape[1] != 1:
            raise ValueError(f"{type(self).__name__} makes {y.shape[1]} frames of an image; give it a 5-D video.")
        return y if x.ndim == 5 else y.squeeze(1)

    def advance(self, x: jax.Array, state: State, step: Step) -> tuple[jax.Array, State]:
        """Applies the layer to the next chunk of a clip, and returns the result with the state for the chunk after."""
        raise NotImplementedError(f"{type(self).__name__} must define advance(x, state, step).")

    @property
    def _lag(self) -> int:
        """How many frames a layer that looks ahead holds back until its clip's last chunk."""
        return 0

    def _opening(self) -> Opening:
        return Opening()

    def _fused(
        self, signal: Signal, state: State, step: Step, following: Opening, residual: jax.Array | None
    ) -> tuple[Signal, State]:
        """`advance` plus `residual`. A layer may also apply the `following` layer's norm, if that saves a pass."""
        y, state = self.advance(signal.raw, state, step)
        return Signal(y if residual is None else y + residual), state


class FusedLayer(Layer):
    """A layer that defines `_fused` instead of `advance`."""

    def advance(self, x: jax.Array, state: State, step: Step) -> tuple[jax.Array, State]:
        signal, state = self._fused(Signal(x), state, step, Opening(), None)
        return signal.raw, state


def check_channels(layer: Layer, x: jax.Array, channels: int) -> None:
    if x.shape[-1] != channels:
        raise ValueError(
            f"{type(layer).__name__} expects {channels} channels in the last axis, but got shape {x.shape}. "
            "Arrays are channels-last; move a PyTorch tensor's channels with moveaxis(x, 1, -1)."
        )
