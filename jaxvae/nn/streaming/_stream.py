"""`jaxvae.stream`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import ArrayLike, Shaped

from jaxvae.nn.layer import NotStreamable, Step, TooFewFrames, no_frames
from jaxvae.nn.streaming._play import advance
from jaxvae.nn.streaming._script import long_traces
from jaxvae.parallel.mesh import TIME, Layout, Split, name_of, settings, shard

_NEW_CLIP = "Pass state=None to start a new clip."


class _Kind(NamedTuple):
    """What must not change in the course of a stream."""

    model: str
    frames: str
    split: Layout


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ClipState:
    """A stream's memory: a pytree to hand back with the next chunk. Its contents are not an interface."""

    layers: Any
    waiting: jax.Array | None
    """The clip so far, while it is too short to reach every layer."""
    kind: _Kind = dataclasses.field(metadata={"static": True})
    finished: bool = dataclasses.field(metadata={"static": True})


class StepFunction(Protocol):
    def __call__(
        self,
        chunk: Shaped[ArrayLike, "batch time height width channels"],
        state: ClipState | None = None,
        *,
        last: bool = False,
    ) -> tuple[Any, ClipState]: ...


def stream(
    model: Callable[..., Any],
    mesh: Mesh | None = None,
    *,
    split: Split | None = None,
    implementation: str | None = None,
    remat: bool = False,
) -> StepFunction:
    """Returns `step(chunk, state=None, *, last=False)`, which runs `model` on a clip's next frames, compiled.

    It gives `(y, state)`, and the `y` of all steps, joined along time, equal `model(clip)`. `state=None` starts a
    clip. Chunks may have any lengths. A step gives the frames that are ready, perhaps none; `last=True`, whose chunk
    may be empty, gives the rest. The arguments are those of `shard`.

    Whatever mixes frames must be a layer of `jaxvae.nn` or a `Layer` of your own. Other modules and plain JAX may do
    anything to each frame. A model that cannot be streamed exactly raises a `ValueError` that names the layer.

    >>> conv = nn.CausalConv(3, 3, rngs=nnx.Rngs(0))
    >>> step = jaxvae.stream(lambda x: conv(jnp.tanh(conv(x))))
    >>> y, state = step(jnp.ones((1, 2, 4, 4, 3)))
    >>> y, state = step(jnp.ones((1, 3, 4, 4, 3)), state, last=True)
    >>> y.shape
    (1, 3, 4, 4, 3)
    """
    if not callable(model):
        raise ValueError(f"model is a {type(model).__name__}, which cannot be called. Pass a module or a function.")
    run = shard(_step, mesh, split=split, implementation=implementation, remat=remat)

    def step(chunk: Any, state: ClipState | None = None, *, last: bool = False) -> tuple[Any, ClipState]:
        if not isinstance(chunk, jax.Array | np.ndarray) or chunk.ndim != 5:
            raise ValueError(
                f"A chunk is a NumPy or JAX array (batch, time, height, width, channels), but this is a "
                f"{type(chunk).__name__} of shape {getattr(chunk, 'shape', None)}. For one frame, use x[:, i : i + 1]."
            )
        if state is not None and not isinstance(state, ClipState):
            raise ValueError(f"state is a {type(state).__name__}, not what the previous step returned. {_NEW_CLIP}")
        if state is not None and state.finished:
            raise ValueError(f"This stream was ended by last=True. {_NEW_CLIP}")
        return run(model, chunk, state, bool(last))

    return step


def _step(model: Callable[..., Any], x: jax.Array, state: ClipState | None, last: bool) -> tuple[Any, ClipState]:
    kind = _Kind(name_of(model), f"{x.dtype}[{len(x)}, :, {', '.join(map(str, x.shape[2:]))}]", settings().layout)
    for name, had, has in zip(_Kind._fields, state.kind if state else kind, kind, strict=True):
        if had != has:
            raise ValueError(f"This state belongs to a stream with the {name} {had}, not {has}. {_NEW_CLIP}")
    first = state is None or state.waiting is not None
    if state is not None and state.waiting is not None:
        x = jnp.concatenate([state.waiting, x], TIME)
    try:
        y, layers = advance(model, x, state and state.layers, Step(first, last))
    except TooFewFrames:
        return jax.tree.map(no_frames, long_traces(model, x, "")[0].result), ClipState(None, x, kind, False)
    return y, ClipState(None if last else layers, None, kind, last)


def streaming_refusal(model: Callable[..., Any], shape: Sequence[int], dtype: Any = jnp.float32) -> str | None:
    """Why `model` cannot be streamed from a first chunk of `shape`, or of more frames if it needs them; else None."""
    batch, frames, *picture = shape
    try:
        chunk = jax.ShapeDtypeStruct(tuple(shape), dtype)
        jax.eval_shape(lambda x: advance(model, x, None, Step(last=False)), chunk)
    except TooFewFrames:
        return streaming_refusal(model, (batch, 2 * frames + 1, *picture), dtype)
    except NotStreamable as refusal:
        return str(refusal)
    return None
