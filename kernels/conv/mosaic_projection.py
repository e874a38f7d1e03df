"""A norm and a convolution along time alone, to a few channels, in one pass over memory for Hopper.

A warpgroup follows 64 pixels through time. It keeps their last normed frames in registers, multiplies them from there,
and updates the history in place.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxvae.kernels._norm import Norm
from jaxvae.kernels._store import stored
from jaxvae.kernels.conv.mosaic_pipeline import as_matrix
from jaxvae.kernels.conv.mosaic_registers import load_as, normalize, per_channel

OUTPUTS = 32
_PIXELS = 64
_MAX_CHANNELS = 128


def fits(shape: tuple[int, ...]) -> bool:
    """Whether the kernel takes videos of this shape. It masks nothing, and holds three frames in registers."""
    return shape[2] * shape[3] % _PIXELS == shape[4] % 32 == 0 and shape[4] <= _MAX_CHANNELS


@stored
def project(
    norm: Norm, x: jax.Array, history: jax.Array, gain: jax.Array, kernel: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """For a kernel of (history + 1, channels, OUTPUTS): (batch, time, height, width, OUTPUTS), and the next history."""
    batch, frames, height, width, channels = x.shape
    history_ref = jax.new_ref(history.reshape(batch, -1, height * width, channels))

    def norm_and_project(x_ref: Any, gain_ref: Any, kernel_ref: Any, out_ref: Any, filters: Any, arrived: Any) -> None:
        # With four channels to a lane, a warp reads whole sectors of memory.
        wide, narrow = plgpu.Layout.WGMMA_UPCAST_2X, plgpu.Layout.WGMMA

        def at(frame: Any) -> tuple[Any, ...]:
            return lax.axis_index("sample"), frame, pl.ds(lax.axis_index("pixels") * _PIXELS, _PIXELS)

        def one_frame(frame: jax.Array, carry: tuple[jax.Array, list[jax.Array]]) -> tuple[jax.Array, list[jax.Array]]:
            raw, past = carry
            coming = load_as(wide, x_ref.at[at(jnp.minimum(frame + 1, frames - 1))])
            normed = normalize(norm, raw.astype(jnp.float32), per_channel(wide, gain_ref, raw.shape), wide)
            window = [*past, plgpu.layout_cast(normed.astype(x.dtype), narrow)]

            def multiply(sums: Any) -> jax.Array:
                for tap, pixels in enumerate(window):
                    plgpu.wgmma(sums, pixels, filters.at[tap])
                return sums[...]

            out_ref[at(frame)] = pl.run_scoped(multiply, plgpu.ACC((_PIXELS, OUTPUTS))).astype(x.dtype)
            return coming, window[1:]

        plgpu.copy_gmem_to_smem(kernel_ref, filters, arrived)
        past = [load_as(narrow, history_ref.at[at(i)]) for i in range(history.shape[1])]
        first = load_as(wide, x_ref.at[at(0)])
        plgpu.barrier_wait(arrived)
        for i, frame in enumerate(lax.fori_loop(0, frames, one_frame, (first, past))[1]):
            history_ref[at(i)] = frame

    # A thread writes only elements that no other thread touches, so it needs no barriers.
    params = plgpu.CompilerParams(
        approx_math=True, unsafe_no_auto_barriers=True, lowering_semantics=plgpu.LoweringSemantics.Lane
    )
    y = plgpu.kernel(
        norm_and_project,
        out_type=jax.ShapeDtypeStruct((batch, frames, height * width, OUTPUTS), x.dtype),
        scratch_types=[as_matrix(kernel.shape, kernel.dtype), plgpu.Barrier()],
        grid=(batch, height * width // _PIXELS),
        grid_names=("sample", "pixels"),
        compiler_params=params,
    )(x.reshape(batch, frames, -1, channels), gain, kernel)
    return y.reshape(*x.shape[:4], OUTPUTS), jax.freeze(history_ref).reshape(history.shape)
