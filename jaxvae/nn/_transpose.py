"""Transposed convolution, as an ordinary one that makes a whole cell of the larger picture at each position."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxvae.kernels.conv.fusion_hints import FusionHints
from jaxvae.kernels.conv.problem import Weights
from jaxvae.nn._geometry import Ints, Padding, check_groups, check_kernel_size, each, padding_pairs
from jaxvae.nn._layer import Layer, NewVideo, State, Step, Video, check_channels, is_whole
from jaxvae.nn._pad import crop, trim_front
from jaxvae.nn._resample import unfold
from jaxvae.parallel.mesh import TIME
from jaxvae.parallel.windows import Window, convolve

_LECUN_NORMAL = nnx.initializers.lecun_normal()


class _Cells(NamedTuple):
    """One dimension. Each `window` of the input gives a cell of `stride` results; `cut` rows go at the ends."""

    window: Window
    stride: int
    taps: tuple[tuple[int, ...], ...]
    """For each input of the window and each result of the cell, the tap that joins them; past the last for none."""
    cut: tuple[int, int]

    @classmethod
    def of(
        cls, kernel: int, stride: int, dilation: int, crops: tuple[int, int], extra: int, *, shift: bool
    ) -> "_Cells":
        """Input `i` reaches result `i * stride + tap * dilation - crops[0]`.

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

    A size becomes `(size - 1) * stride + (kernel - 1) * dilation + 1 - before - after + output_padding`. `.kernel`
    is (*kernel_size, in_features / groups, out_features), with its taps in PyTorch's order.

    Args:
        in_features, out_features: Channels.
        kernel_size: (height, width) or (time, height, width).
        strides, kernel_dilation: One number, or one for each dimension of the kernel.
        padding: What is cut off the result: one number, or for each dimension a number or a pair (before, after).
        output_padding: How much less is cut off its end.
        feature_group_count, use_bias, dtype, param_dtype, precision, kernel_init, bias_init: As for `Conv`.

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
        dtype: Any = None,
        param_dtype: Any = jnp.float32,
        precision: Any = None,
        kernel_init: nnx.Initializer = _LECUN_NORMAL,
        bias_init: nnx.Initializer = nnx.initializers.zeros,
        rngs: nnx.Rngs,
    ) -> None:
        rank = check_kernel_size(kernel_size)
        check_groups(feature_group_count, in_features, out_features)
        geometry = kernel_size, each("strides", strides, rank), each("kernel_dilation", kernel_dilation, rank)
        windows = (Window(),) * (3 - rank) + tuple(map(Window, *geometry, padding_pairs(padding, rank)))
        extras = (0,) * (3 - rank) + each("output_padding", output_padding, rank)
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
        x = x.astype(self.dtype or (x.dtype if jnp.issubdtype(x.dtype, jnp.floating) else self.kernel.dtype))
        (time, rows, columns), (history, trimming) = self._cells, state or (None, None)
        result = convolve(
            x,
            self._cell_weights(),
            (time.window, rows.window, columns.window),
            hints=FusionHints(),
            history=history,
            last=step.last,
            groups=self.feature_group_count,
            precision=self.precision or jax.default_matmul_precision.value,
        )
        assert result.raw is not None
        y = unfold(result.raw, [cells.stride for cells in self._cells], "cthw")
        y = crop(y, ((0, time.cut[1] if step.last else 0), rows.cut, columns.cut))
        y, trimming = trim_front(y, time.cut[0], trimming)
        if is_whole(step) and not y.shape[TIME]:
            raise ValueError(f"The padding cuts off all that {x.shape[TIME]} frames give. Use more, or less padding.")
        return y, (result.history, trimming)

    def _cell_weights(self) -> Weights:
        """The weights of the convolution whose channels are (channel, frame, row, column) of a cell."""
        kernel = self.kernel[...] if len(self.kernel_size) == 3 else self.kernel[...][None]
        kernel = jnp.pad(kernel, [(0, 1)] * 3 + [(0, 0)] * 2)
        for axis, cells in reversed(list(enumerate(self._cells))):
            kernel = jnp.take(kernel, np.array(cells.taps), axis)
        kernel = kernel.transpose(0, 2, 4, 6, 7, 1, 3, 5)
        cell = math.prod(kernel.shape[5:])
        return Weights(
            kernel.reshape(*kernel.shape[:4], -1), None if self.bias is None else self.bias[...].repeat(cell)
        )

    @property
    def _lag(self) -> int | None:
        time = self._cells[0]
        return 0 if (time.window, time.stride, time.cut) == (Window(), 1, (0, 0)) else None
