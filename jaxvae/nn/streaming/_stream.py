"""Compiles a user's model into a function that takes a clip chunk by chunk."""

from collections.abc import Callable
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import PyTree

from jaxvae.nn._layer import Step, TooFewFrames, no_frames
from jaxvae.nn.streaming._advance import advance, long_traces
from jaxvae.nn.streaming._state import Frames, StreamKind, StreamState, check_open, resume
from jaxvae.parallel.mesh import Split, name_of, settings, shard


class StreamStep(Protocol):
    def __call__(
        self, chunk: Frames, state: StreamState | None = None, *, last: bool = False
    ) -> tuple[PyTree, StreamState]: ...


def stream(
    model: Callable[..., PyTree],
    mesh: Mesh | None = None,
    *,
    split: Split | None = None,
    implementation: str | None = None,
    remat: bool = False,
    max_frames: int | None = None,
) -> StreamStep:
    """Returns `step(chunk, state=None, *, last=False)`, which runs `model` on a clip's next frames, compiled.

    It gives `(y, state)`, and the `y` of all steps, joined along time, equal `model(clip)`. `state=None` starts a clip.
    Chunks are 5-D and may have any lengths. A step gives the frames that are ready, perhaps none; `last=True`, whose
    chunk may be empty, gives the rest. A model that cannot be streamed exactly raises a `ValueError` that names the
    layer.

    Args:
        model: A module or a function of a video. Whatever mixes frames in it must be a layer of `jaxvae.nn` or a
            `Layer` of your own. Other modules and plain JAX may do anything to each frame.
        mesh: The mesh that each step is split over, as for `shard`.
        split: The mesh axes for each dimension, as for `shard`.
        implementation: The convolution's back end; by default the fastest that applies.
        remat: Whether to recompute each `Residual` block in the backward pass.
        max_frames: The most frames that a layer of causal attention will get in a clip, which sizes its memory of them.
            Its results for any more are NaN.

    Examples:
        >>> conv = nn.CausalConv(3, 3, rngs=nnx.Rngs(0))
        >>> step = jaxvae.stream(lambda x: conv(jnp.tanh(conv(x))))
        >>> y, state = step(jnp.ones((1, 2, 4, 4, 3)))
        >>> y, state = step(jnp.ones((1, 3, 4, 4, 3)), state, last=True)
        >>> y.shape
        (1, 3, 4, 4, 3)
    """
    if not callable(model):
        raise ValueError(f"model is a {type(model).__name__}, which cannot be called. Pass a module or a function.")
    if max_frames is not None and not (isinstance(max_frames, int) and max_frames > 0):
        raise ValueError(f"max_frames={max_frames!r} must be a whole number, at least 1.")
    run = shard(_step, mesh, split=split, implementation=implementation, remat=remat)

    def step(chunk: Frames, state: StreamState | None = None, *, last: bool = False) -> tuple[PyTree, StreamState]:
        if not isinstance(chunk, jax.Array | np.ndarray) or chunk.ndim != 5:
            raise ValueError(
                f"A chunk is a NumPy or JAX array (batch, time, height, width, channels), but this is a "
                f"{type(chunk).__name__} of shape {getattr(chunk, 'shape', None)}. For one frame, use x[:, i : i + 1]."
            )
        check_open(state)
        first = state is None or not state.started
        return run(model, chunk, state, Step(first, bool(last), max_frames=max_frames))

    return step


def _step(
    model: Callable[..., PyTree], x: jax.Array, state: StreamState | None, step: Step
) -> tuple[PyTree, StreamState]:
    state = resume(state, StreamKind.of(name_of(model), "stream", x.shape, x.dtype, settings().layout))
    x = jnp.asarray(state.after_waiting(x))
    try:
        y, layers = advance(model, x, state.layers, step)
    except TooFewFrames:
        return jax.tree.map(no_frames, long_traces(model, x, "")[0].result), StreamState(state.kind, waiting=x)
    return y, StreamState(state.kind, None if step.last else layers, started=True, finished=step.last)
