"""A local operation on the windows of a global video that may come in chunks."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jaxvae.parallel.mesh import HEIGHT, TIME, WIDTH, settings
from jaxvae.parallel.windows._blocks import line, pad_to_blocks, per_device, strip_padding
from jaxvae.parallel.windows._delay import held_frames
from jaxvae.parallel.windows._halo import fetch, whole_window
from jaxvae.parallel.windows._window import Window, plan_window


def slide(
    fn: Callable[[jax.Array], jax.Array],
    x: jax.Array,
    windows: Sequence[Window],
    history: jax.Array | None,
    *,
    first: bool,
    last: bool,
) -> tuple[jax.Array, jax.Array | None]:
    """`map_windows` for one chunk of a clip, with `fn` keeping channels and dtype. Also returns the next history."""
    counts, time = settings().layout.counts, windows[0]
    time = time if last else dataclasses.replace(time, padding=(time.padding[0], 0))
    frames = plan_window(x.shape[TIME], counts[TIME], time, None if first else held_frames(history))
    rows, columns = (plan_window(x.shape[d], counts[d], windows[d - 1]) for d in (HEIGHT, WIDTH))
    if not (rows.out_size and columns.out_size) or (first and last and not frames.out_size):
        raise ValueError(
            f"An input of {x.shape[1:4]} (time, height, width) is smaller than the window of "
            f"{tuple(w.reach for w in windows)}, padding included. Use a larger input or more padding."
        )
    kept = () if last else frames.unfinished
    to_first_device = [kept] + [(None,) * len(kept)] * (counts[TIME] - 1)

    def local(blocks: tuple[jax.Array, jax.Array | None], _: None) -> tuple[jax.Array | None, jax.Array | None]:
        block, history = blocks
        next_history = fetch(block, line(TIME), to_first_device, history)
        if not frames.out_size:
            return None, next_history
        block = whole_window(block, line(TIME), frames, history)
        return fn(whole_window(whole_window(block, line(HEIGHT), rows), line(WIDTH), columns)), next_history

    y, history = per_device(local, (pad_to_blocks(x), history))
    shape = (len(x), frames.out_size, rows.out_size, columns.out_size, x.shape[4])
    return jnp.zeros(shape, x.dtype) if y is None else strip_padding(y, shape), history
