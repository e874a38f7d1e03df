"""The base class of all layers, which take a clip whole or chunk by chunk, and can fuse with their neighbours."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias, TypeGuard

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, PyTree, Shaped

from jaxvae.kernels.conv.fusion_hints import FusionHints
from jaxvae.kernels.norm import Norm
from jaxvae.parallel.mesh import TIME, Placement, defensive_copy, has_settings, settings, shard

Video = Shaped[Array, "batch time height width channels"]
NewVideo = Shaped[Array, "batch new_time new_height new_width new_channels"]

State: TypeAlias = PyTree
"""What a layer remembers between chunks: a pytree of videos, shaped like the layer. None at the start of a clip."""

INTERCEPTOR = jax.make_user_context(default_value=None)
"""The `Interceptor` that takes over each `layer(x)` while a stream runs a user's `__call__`, or else None."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Step:
    """Tells a layer where a chunk stands in its clip. The default is a whole clip.

    Args:
        first: Whether the chunk starts its clip.
        last: Whether it ends the clip, so that a layer must give the frames that it has held back.
        condition: Arrays for the layers that are conditioned on something, such as a timestep.
        max_frames: The most frames that a layer which keeps them all, such as causal attention, will get in this clip.
    """

    first: bool = dataclasses.field(default=True, metadata={"static": True})
    last: bool = dataclasses.field(default=True, metadata={"static": True})
    condition: PyTree = None
    max_frames: int | None = dataclasses.field(default=None, metadata={"static": True})


def is_whole(step: Step) -> bool:
    return step.first and step.last


class NotStreamable(ValueError):
    """A layer cannot give, chunk by chunk, what it gives for the whole clip."""


class TooFewFrames(ValueError):
    """A clip's first chunk was used up before it reached every layer."""


class Activations(NamedTuple):
    """A layer's result on its way along a chain: `raw`, and `activated` if the next norm or ReLU was fused in."""

    raw: Any
    activated: jax.Array | None = None
    hints: FusionHints = FusionHints()
    """What the next layer's kernel can use in place of reading `raw`."""

    def map(self, fn: Callable[[jax.Array], jax.Array]) -> "Activations":
        raw, activated = jax.tree.map(fn, (self.raw, self.activated))
        return Activations(raw, activated, self.hints)


class Prologue(NamedTuple):
    """Describes how a layer begins, so that the layer before it can do that work in its epilogue."""

    norm: Norm | None = None
    gain: jax.Array | None = None
    needs_raw: bool = True
    """Whether the layer also needs its input as it was before the norm or ReLU."""
    kernel_shape: tuple[int, ...] | None = None
    """The shape of the kernel of the convolution that follows the norm."""
    needs_moments: bool = False
    is_relu: bool = False


class Epilogue(NamedTuple):
    """Describes a pointwise layer in full, so that the convolution before it can take its place."""

    function: Literal["silu", "swiglu"] | Norm
    norm_weights: tuple[nnx.Variable, nnx.Variable] | None = None
    """A norm's gain and bias."""


class Layer(nnx.Module):
    """The base class of layers on channels-last videos. `layer(x)` takes a whole clip, and `advance` a chunk.

    A subclass defines `advance`.
    """

    def __call__(
        self, x: Shaped[Array, "batch *time height width channels"]
    ) -> Shaped[Array, "batch *new_time new_height new_width new_channels"]:
        """Applies the layer to a whole video, or to images (batch, height, width, channels)."""
        self._check_rank(x)
        if INTERCEPTOR.value is not None:
            x = jnp.asarray(x)
            return INTERCEPTOR.value.on_video(self, x) if x.ndim == 5 else _on_whole_clip(self, x)
        if not has_settings() and Placement.find(None, None, x).mesh is not None:
            return shard(_on_whole_clip)(self, x)
        return _on_whole_clip(self, jnp.asarray(defensive_copy(x)))

    def advance(self, x: Video, state: State, step: Step) -> tuple[NewVideo, State]:
        """Applies the layer to the next chunk of a clip, and returns the result with the state for the chunk after.

        Args:
            x: The chunk, (batch, time, height, width, channels).
            state: What the call on the previous chunk returned, or None at the start of a clip.
            step: Where the chunk stands in its clip.
        """
        raise NotImplementedError(f"{type(self).__name__} must define advance(x, state, step).")

    @property
    def _lag(self) -> int | None:
        """How many frames a layer that looks ahead holds back until its clip's last chunk; None if that varies."""
        return 0

    @property
    def _takes_anything(self) -> bool:
        """Whether the layer only passes arrays on, and so is given them at any rank and length."""
        return False

    def _stream_refusal(self) -> str | None:
        """Returns why this layer itself, apart from any inside it, cannot be streamed, and the way out; or None."""
        return None

    def _check_rank(self, x: jax.Array) -> None:
        if x.ndim not in (4, 5):
            raise ValueError(
                f"{type(self).__name__} got shape {x.shape}, but takes (batch, time, height, width, channels) "
                "or (batch, height, width, channels)."
            )

    def _prologue(self) -> Prologue:
        return Prologue()

    def _as_epilogue(self) -> Epilogue | None:
        return None

    def _fused(
        self, inputs: Activations, state: State, step: Step, following: Prologue, residual: jax.Array | None
    ) -> tuple[Activations, State]:
        """Does `advance` and adds `residual`. It may also apply the `following` layer's norm, if that saves a pass."""
        y, state = self.advance(inputs.raw, state, step)
        return Activations(add_shortcut(y, residual, step)), state

    def _feed(
        self,
        inputs: Activations,
        state: State,
        step: Step,
        following: Prologue,
        residual: jax.Array | None,
        **options: Any,
    ) -> tuple[Activations, State]:
        """Calls `_fused`, but first deals with images and with chunks of no frames, which that need not expect."""
        run = self._fused if fuses(self) else functools.partial(Layer._fused, self)
        if self._takes_anything:
            return run(inputs, state, step, following, residual)
        x, name = jax.tree.leaves(inputs)[0], type(self).__name__
        self._check_rank(x)
        if x.ndim == 4:
            if not is_whole(step):
                raise NotStreamable(f"{name} got images {x.shape} in a stream. Between layers, keep a video 5-D.")

            def on_images() -> Activations:
                skip = None if residual is None else residual[:, None]
                video, _ = run(inputs.map(lambda x: x[:, None]), None, step, following, skip, **options)
                if (frames := jax.tree.leaves(video)[0].shape[TIME]) != 1:
                    raise ValueError(f"{name} makes {frames} frames of an image; give it a 5-D video.")
                return video.map(lambda y: y.squeeze(TIME))

            interceptor, arrays = INTERCEPTOR.value, (inputs.raw, inputs.activated, residual)
            return on_images() if interceptor is None else interceptor.on_images(arrays, on_images), None
        if x.shape[TIME] or is_whole(step):
            return run(inputs, state, step, following, residual, **options)
        if step.first:
            raise TooFewFrames(f"No frame of the clip's first chunk reaches {name}. Start with a longer chunk.")
        if step.last and (jax.tree.leaves(state) or self._lag):
            return run(inputs, state, step, following, residual, **options)

        def on_one_frame() -> jax.Array:
            frame = jnp.zeros((len(x), 1, *x.shape[2:]), x.dtype)
            y, _ = run(Activations(frame), state, dataclasses.replace(step, last=False), Prologue(), None, **options)
            return y.raw

        return Activations(add_shortcut(no_frames(jax.eval_shape(on_one_frame)), residual, step)), state


class FusedLayer(Layer):
    """A layer that defines `_fused` instead of `advance`."""

    def advance(self, x: Video, state: State, step: Step) -> tuple[NewVideo, State]:
        y, state = self._fused(Activations(x), state, step, Prologue(), None)
        return y.raw, state


def is_plain_layer(fn: object) -> TypeGuard[Layer]:
    """Returns whether calling `fn` does nothing but its `advance`."""
    return isinstance(fn, Layer) and type(fn).__call__ is Layer.__call__


def fuses(layer: Layer) -> bool:
    """Returns whether `_fused` is all that the layer does, since a subclass may wrap it in its own `advance`."""
    return type(layer).advance is FusedLayer.advance


def feed(layer: Layer, x: jax.Array, state: State, step: Step) -> tuple[jax.Array, State]:
    """Does `layer.advance`, and also takes images and chunks of no frames."""
    y, state = layer._feed(Activations(x), state, step, Prologue(), None)
    return y.raw, state


def _on_whole_clip(layer: Layer, x: jax.Array) -> jax.Array:
    return feed(layer, x, None, Step())[0]


def no_frames(like: jax.Array | jax.ShapeDtypeStruct) -> jax.Array:
    return jnp.zeros((like.shape[0], 0, *like.shape[2:]), like.dtype)


def add_shortcut(y: jax.Array, residual: jax.Array | None, step: Step) -> jax.Array:
    if residual is None:
        return y
    if not is_whole(step) and y.shape[TIME] != residual.shape[TIME]:
        raise NotStreamable(
            f"A Residual's block gives {y.shape[TIME]} frames for this chunk, but its shortcut {residual.shape[TIME]}. "
            "Give it the whole clip, or chunks for which both give as many."
        )
    return y + residual


def as_float(x: jax.Array) -> jax.Array:
    """Converts integers and booleans to float32, so that a result in the input's dtype is not truncated."""
    return x if jnp.issubdtype(x.dtype, jnp.inexact) else x.astype(jnp.float32)


def arithmetic(dtype: DTypeLike | None, x: jax.Array, param_dtype: DTypeLike) -> tuple[DTypeLike, bool]:
    """Returns the dtype of a convolution's result, and whether it multiplies in scaled float16."""
    if dtype is None and settings().scales_to_float16:
        return jnp.float32, True
    return dtype or (x.dtype if jnp.issubdtype(x.dtype, jnp.floating) else param_dtype), False


def check_channels(layer: Layer, x: jax.Array, channels: int) -> None:
    if x.shape[-1] != channels:
        raise ValueError(
            f"{type(layer).__name__} expects {channels} channels in the last axis, but got shape {x.shape}. "
            "Arrays are channels-last; move a PyTorch tensor's channels with moveaxis(x, 1, -1)."
        )
