"""Computes a transposed convolution as an ordinary one that gives a whole cell of results at each position."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from einops.array_api import rearrange
from flax import nnx
from jax.typing import DTypeLike

from jaxvae.kernels.conv.fusion_hints import FusionHints
from jaxvae.kernels.conv.problem import Weights
from jaxvae.nn._fold import unfold
from jaxvae.nn._geometry import Ints, Padding, check_groups, check_kernel_size, padding_pairs, per_dimension
from jaxvae.nn._layer import Layer, NewVideo, State, Step, Video, arithmetic, check_channels, is_whole
from jaxvae.nn._pad import crop, trim_front
from jaxvae.parallel.mesh import TIME
from jaxvae.parallel.windows import Window, convolve

_LECUN_NORMAL = nnx.initializers.lecun_normal()


class _Cells(NamedTuple):
    """The geometry along one dimension, where each `window` of the input gives a cell of `stride` results."""

    window: Window
    stride: int
    taps: tuple[tuple[int, ...], ...]
    """The tap that joins each input of the window to each result of the cell, or the kernel's size if none does."""
    cut: tuple[int, int]
    """How many results are cropped from the start and from the end."""

    @classmethod
    def of(
        cls, kernel: int, stride: int, dilation: int, crops: tuple[int, int], extra: int, *, shift: bool
    ) -> "_Cells":
        """Plans the cells, given that input `i` reaches result `i * stride + tap * dilation - crops[0]`.

        With `shift`, cells start at the first result that is kept, so none moves afterwards. Without, they start
        where an input does, so that none waits for a later input.
        """
        reach, offset = (kernel - 1) * dilation + 1, crops[0] if shift else 0
        growth = reach - stride - offset - crops[1] + extra
        more_cells, surplus = math.ceil(growth / stride), -growth % stride
        # The surplus must lie in a cell that needs padding, which a stream makes only when it ends.
        ahead = max(math.ceil(offset / stride), bool(surplus) - more_cells)
        behind = max((reach - 1 - offset) // stride, more_cells, 0)
        window = Window(behind + 1 + ahead, padding=(behind, ahead + more_cells))

        def tap(source: int, result: int) -> int:
            index, off_grid = divmod(result + offset - source * stride, dilation)
            return kernel if off_grid or not 0 <= index < kernel else index

        taps = tuple(tuple(tap(source, result) for result in range(stride)) for source in range(-behind, ahead + 1))
        return cls(window, stride, taps, (crops[0] - offset, surplus))


class ConvTranspose(Layer):
    """A 2-D or 3-D transposed convolution, with the geometry of `torch.nn.ConvTranspose2d` and `ConvTranspose3d`.

    A size becomes `(size - 1) * stride + (kernel - 1) * dilation + 1 - before - after + output_padding`. `.kernel` is
    `(*kernel_size, in_features / groups, out_features)`, with its taps in PyTorch's order. The arguments are those of
    `Conv`, except for these.

    Args:
        padding: What is cut off the result: one number, or for each dimension a number or a pair (before, after).
        output_padding: How much less is cut off its end.

    Examples:
        >>> nn.ConvTranspose(8, 4, (4, 4), 2, padding=1, rngs=nnx.Rngs(0))(jnp.ones((1, 5, 3, 8))).shape
        (1, 10, 6, 4)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: Sequence[int],
        strides: Ints = 1,
        *,
        padding: Padding = 0,
        output_padding: Ints = 0,
        kernel_dilation: Ints = 1,
        feature_group_count: int = 1,
        use_bias: bool = True,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: jax.lax.PrecisionLike = None,
        kernel_init: nnx.Initializer = _LECUN_NORMAL,
        bias_init: nnx.Initializer = nnx.initializers.zeros,
        rngs: nnx.Rngs,
    ) -> None:
        rank = check_kernel_size(kernel_size)
        check_groups(feature_group_count, in_features, out_features)
        geometry = (
            kernel_size,
            per_dimension("strides", strides, rank),
            per_dimension("kernel_dilation", kernel_dilation, rank),
        )
        windows = (Window(),) * (3 - rank) + tuple(map(Window, *geometry, padding_pairs(padding, rank)))
        extras = (0,) * (3 - rank) + per_dimension("output_padding", output_padding, rank)
        if not all(0 <= extra < max(w.stride, w.dilation) for w, extra in zip(windows, extras, strict=True)):
            raise ValueError(f"output_padding={output_padding!r} must be at least 0, and below the stride or dilation.")
        self._cells = tuple(
            _Cells.of(w.kernel, w.stride, w.dilation, w.padding, extra, shift=dimension != TIME)
            for dimension, (w, extra) in enumerate(zip(windows, extras, strict=True), TIME)
        )
        self.in_features, self.out_features, self.kernel_size = in_features, out_features, tuple(kernel_size)
        self.feature_group_count, self.dtype, self.precision = feature_group_count, dtype, precision
        shape = (*kernel_size, in_features // feature_group_count, out_features)
        self.kernel = nnx.Param(kernel_init(rngs.params(), shape, param_dtype))
        self.bias = nnx.Param(bias_init(rngs.params(), (out_features,), param_dtype)) if use_bias else None

    def advance(self, x: Video, state: State, step: Step) -> tuple[NewVideo, State]:
        check_channels(self, x, self.in_features)
        dtype, is_scaled = arithmetic(self.dtype, x, self.kernel.dtype)
        (time, rows, columns), (history, trimming) = self._cells, state or (None, None)
        result = convolve(
            x.astype(dtype),
            self._cell_weights(),
            (time.window, rows.window, columns.window),
            hints=FusionHints(),
            history=history,
            last=step.last,
            groups=self.feature_group_count,
            precision=self.precision or jax.default_matmul_precision.value,
            scales_to_float16=is_scaled,
        )
        assert result.raw is not None
        y = unfold(result.raw, [cells.stride for cells in self._cells], "cthw")
        y = crop(y, ((0, time.cut[1] if step.last else 0), rows.cut, columns.cut))
        y, trimming = trim_front(y, time.cut[0], trimming)
        if is_whole(step) and not y.shape[TIME]:
            raise ValueError(f"The padding cuts off all that {x.shape[TIME]} frames give. Use more, or less padding.")
        return y, (result.history, trimming)

    def _cell_weights(self) -> Weights:
        """Returns the weights of the convolution whose output channels are a cell's (channel, frame, row, column)."""
        kernel = self.kernel[...] if len(self.kernel_size) == 3 else self.kernel[...][None]
        kernel = jnp.pad(kernel, [(0, 1)] * 3 + [(0, 0)] * 2)
        for axis, cells in reversed(list(enumerate(self._cells))):
            kernel = jnp.take(kernel, np.array(cells.taps), axis)
        kernel = rearrange(kernel, "T t H h W w i o -> T H W i (o t h w)")
        return Weights(
            kernel, None if self.bias is None else self.bias[...].repeat(kernel.shape[4] // self.out_features)
        )

    @property
    def _lag(self) -> int | None:
        time = self._cells[0]
        return 0 if (time.window, time.stride, time.cut) == (Window(), 1, (0, 0)) else None
