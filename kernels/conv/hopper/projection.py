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

from jaxvae.compilation.in_place import fenced
from jaxvae.compilation.kernel_export import exported_kernel
from jaxvae.kernels.conv.hopper.pipeline import as_matrix
from jaxvae.kernels.conv.hopper.registers import PASS_PARAMS, load_as, normalize, per_channel, store_scattered
from jaxvae.kernels.norm import Norm

OUTPUTS = 32
_PIXELS = 64
_MAX_CHANNELS = 96

_Carry = tuple[list[jax.Array], jax.Array]
"""The last normed frames, and the next raw one, which is read a step early to hide the wait."""


def fits(shape: tuple[int, ...]) -> bool:
    """Whether the kernel takes videos of this shape. It masks nothing, and holds four frames in registers."""
    return shape[2] * shape[3] % _PIXELS == shape[4] % 32 == 0 and shape[4] <= _MAX_CHANNELS


@exported_kernel
@fenced
def project(
    norm: Norm, x: jax.Array, history: jax.Array, gain: jax.Array, kernel: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """For a kernel of (history + 1, channels, OUTPUTS): (batch, time, OUTPUTS, height, width), and the next history."""
    batch, frames, height, width, channels = x.shape
    history_ref = jax.new_ref(history.reshape(batch, -1, height * width, channels))

    def norm_and_project(x_ref: Any, gain_ref: Any, kernel_ref: Any, out_ref: Any, filters: Any, arrived: Any) -> None:
        # With four channels to a lane, a warp reads whole sectors of memory.
        wide, narrow = plgpu.Layout.WGMMA_UPCAST_2X, plgpu.Layout.WGMMA
        sample, pixels = lax.axis_index("sample"), pl.ds(lax.axis_index("pixels") * _PIXELS, _PIXELS)

        def read(frame: Any) -> jax.Array:
            return load_as(wide, x_ref.at[sample, jnp.minimum(frame, frames - 1), pixels])

        def one_frame(frame: jax.Array, carry: _Carry) -> _Carry:
            (past, raw), coming = carry, read(frame + 1)
            normed = normalize(norm, raw.astype(jnp.float32), per_channel(wide, gain_ref, raw.shape), wide)
            window = [*past, plgpu.layout_cast(normed.astype(x.dtype), narrow)]

            def multiply(sums: Any) -> jax.Array:
                for tap, y in enumerate(window):
                    plgpu.wgmma(sums, y, filters.at[tap])
                return sums[...].astype(x.dtype)

            y = plgpu.layout_cast(pl.run_scoped(multiply, plgpu.ACC((_PIXELS, OUTPUTS))), plgpu.Layout.WGMMA_TRANSPOSED)
            store_scattered(out_ref.at[sample, frame, :, pixels].transpose((1, 0)), y)
            return window[1:], coming

        plgpu.copy_gmem_to_smem(kernel_ref, filters, arrived)
        past = [load_as(narrow, history_ref.at[sample, i, pixels]) for i in range(history.shape[1])]
        first = read(0)
        plgpu.barrier_wait(arrived)
        for i, frame in enumerate(lax.fori_loop(0, frames, one_frame, (past, first))[0]):
            store_scattered(history_ref.at[sample, i, pixels], frame)

    y = plgpu.kernel(
        norm_and_project,
        out_type=jax.ShapeDtypeStruct((batch, frames, OUTPUTS, height * width), x.dtype),
        scratch_types=[as_matrix(kernel.shape, kernel.dtype), plgpu.Barrier()],
        grid=(batch, height * width // _PIXELS),
        grid_names=("sample", "pixels"),
        compiler_params=PASS_PARAMS,
    )(x.reshape(batch, frames, -1, channels), gain, kernel)
    return y.reshape(batch, frames, OUTPUTS, height, width), jax.freeze(history_ref).reshape(history.shape)
