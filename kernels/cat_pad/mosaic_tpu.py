"""The causal cat+pad in Pallas for TPU. A grid step writes one row."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxvae.kernels.cat_pad.reference import Padding, padded_type


def cat_pad(x: jax.Array, cache: jax.Array | None, padding: Padding, *, interpret: bool = False) -> jax.Array:
    out = padded_type(x, padding)
    (front, _), (top, _), (left, _) = padding
    height, width, channels = x.shape[2:]
    sources = [(x, front)] + ([] if cache is None else [(cache, front - cache.shape[1])])

    def causal_cat_pad(*refs: Any) -> None:
        frame, row, out_ref = pl.program_id(1), pl.program_id(2) - top, refs[-1]
        out_ref[...] = jnp.zeros_like(out_ref)
        for ref, (source, first) in zip(refs, sources, strict=False):

            @pl.when((frame >= first) & (frame < first + source.shape[1]) & (row >= 0) & (row < height))
            def _(ref: Any = ref) -> None:
                out_ref[left : left + width] = ref[...]

    def rows_of(source: jax.Array, first: int) -> pl.BlockSpec:
        def index(sample: jax.Array, frame: jax.Array, row: jax.Array) -> tuple[Any, ...]:
            # While a source is not wanted its index stands still, so the pipeline does not fetch it again.
            wanted = (frame >= first) & (frame < first + source.shape[1])
            row = jnp.where(wanted, jnp.clip(row - top, 0, height - 1), 0)
            return sample, jnp.clip(frame - first, 0, source.shape[1] - 1), row, 0, 0

        return pl.BlockSpec((None, None, None, width, channels), index)

    return pl.pallas_call(
        causal_cat_pad,
        out_shape=out,
        grid=out.shape[:3],
        in_specs=[rows_of(*source) for source in sources],
        out_specs=pl.BlockSpec((None, None, None, *out.shape[3:]), lambda *place: (*place, 0, 0)),
        interpret=interpret,
        name="causal_cat_pad",
    )(*(source for source, _ in sources))
