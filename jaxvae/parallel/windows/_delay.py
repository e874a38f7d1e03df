"""Holds back a stream's last frames, so that a shortcut keeps pace with layers that look ahead."""

import math

import jax
import jax.numpy as jnp

from jaxvae.parallel.mesh import TIME, settings
from jaxvae.parallel.windows._blocks import line, pad_to_blocks, per_device, strip_padding
from jaxvae.parallel.windows._halo import fetch


def held_frames(held: jax.Array | None) -> int:
    """How many frames a history holds."""
    return 0 if held is None else held.shape[TIME] // settings().layout.counts[TIME]


def delay(x: jax.Array, held: jax.Array | None, lag: int) -> tuple[jax.Array, jax.Array | None]:
    """The frames `held` and then those of `x`, cut `lag` frames from the end: (the frames due, those to hold).

    Held frames are kept like a convolution's history: with their filler, on the first device along time.
    """
    if held is None and not lag:
        return x, None
    devices = settings().layout.counts[TIME]
    frames = range(-held_frames(held), x.shape[TIME])
    count = max(len(frames) - lag, 0)
    block = math.ceil(count / devices)
    due = (*frames[:count], *[None] * (block * devices - count))
    kept = tuple(frames[count:])
    wanted = (
        [due[d * block : (d + 1) * block] for d in range(devices)],
        [kept, *[(None,) * len(kept)] * (devices - 1)],
    )

    def local(blocks: tuple[jax.Array, jax.Array | None], _: None) -> list[jax.Array | None]:
        return [fetch(blocks[0], line(TIME), rows, blocks[1]) for rows in wanted]

    y, held = per_device(local, (pad_to_blocks(x), held))
    shape = (x.shape[0], count, *x.shape[2:])
    return jnp.zeros(shape, x.dtype) if y is None else strip_padding(y, shape), held
