"""Hopper's matrix instruction on a window of a patch of pixels.

Pallas multiplies only whole tiles of shared memory, so each column tap would need a load of its own. The hardware
asks less: any 8 consecutive pixels make a group, groups may lie any distance apart, and the swizzle is a function of
the address. So a window 8 pixels wide can start anywhere in a patch, and one load serves all the taps.
"""

from typing import Any

import jax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir.dialects import nvvm

WINDOW = 8
"""The columns of a window. Its pixels are the rows of the sums, in reading order."""


def begin(sums: jax.Array) -> jax.Array:
    """Hands registers over to the matrix unit. Until `end`, only `add_product` may touch them."""
    return _on_sums(sums)(lambda _, sums: mgpu.WGMMAAccumulator.from_registers(sums).value)(sums)


def add_product(sums: jax.Array, window: Any, filters: Any) -> jax.Array:
    """Starts `sums + window @ filters.T`, for a window (rows, 8, depth) and filters (channels, depth)."""
    depth = window.shape[2]
    swizzle = plgpu.SwizzleTransform(2 * depth)

    @_on_sums(sums, plgpu.RefType((swizzle,)), plgpu.RefType((plgpu.TilingTransform((8, depth)), swizzle)))
    def issue(_: Any, sums: Any, window: Any, filters: Any) -> Any:
        groups, filters = mgpu.memref_unsqueeze(window, 1), mgpu.memref_transpose(filters, (1, 0, 3, 2))
        sums = mgpu.wgmma(mgpu.WGMMAAccumulator.from_registers(sums, sync=False), groups, filters, swizzle=2 * depth)
        nvvm.wgmma_commit_group_sync_aligned()
        return sums.value

    return issue(sums, window, filters)


def end(sums: jax.Array) -> jax.Array:
    """Waits for the products."""
    plgpu.wgmma_wait(0)
    return pin(sums)


def pin(sums: jax.Array) -> jax.Array:
    """Keeps the compiler from moving the arithmetic on `sums` across this point."""
    return _on_sums(sums)(lambda _, sums: mgpu.optimization_barrier(sums))(sums)


def _on_sums(sums: jax.Array, *refs: Any) -> Any:
    layout = plgpu.Layout.WGMMA
    return plgpu.inline_mgpu(
        arg_types=(layout, *refs), return_type=plgpu.ShapeDtypeStruct(sums.shape, sums.dtype, layout)
    )
