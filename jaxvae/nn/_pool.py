"""Max and average pooling."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxvae.nn._geometry import (
    Ints,
    Padding,
    check_kernel_size,
    check_streams,
    padding_pairs,
    per_dimension,
    window_refusal,
)
from jaxvae.nn._layer import Layer, NewVideo, State, Step, Video, as_float
from jaxvae.parallel.windows import Window, slide


class _Pooling(Layer):
    def __init__(
        self, kernel_size: Sequence[int], strides: Ints | None, padding: Padding, modes: str | Sequence[str]
    ) -> None:
        rank = check_kernel_size(kernel_size)
        strides = per_dimension("strides", kernel_size if strides is None else strides, rank)
        fields = (
            kernel_size,
            strides,
            (1,) * rank,
            padding_pairs(padding, rank),
            per_dimension("padding_mode", modes, rank),
        )
        self.kernel_size = tuple(kernel_size)
        self._windows = (Window(),) * (3 - rank) + tuple(map(Window, *fields))

    def advance(self, x: Video, state: State, step: Step) -> tuple[NewVideo, State]:
        check_streams(self, step)
        return slide(self._pool, x, self._windows, state, first=step.first, last=step.last)

    def _pool(self, block: jax.Array) -> jax.Array:
        raise NotImplementedError

    def _reduce(self, block: jax.Array, identity: float, operation: object) -> jax.Array:
        sizes, strides = zip(*((window.kernel, window.stride) for window in self._windows), strict=True)
        start = np.array(identity, block.dtype)
        return lax.reduce_window(block, start, operation, (1, *sizes, 1), (1, *strides, 1))  # type: ignore[arg-type]

    @property
    def _lag(self) -> int | None:
        return 0 if self._windows[0] == Window(mode=self._windows[0].mode) else None

    def _stream_refusal(self) -> str | None:
        return window_refusal(self._windows[0])


class MaxPool(_Pooling):
    """Takes the largest value in each window, as `torch.nn.MaxPool2d` and `MaxPool3d` do.

    Args:
        kernel_size: (height, width) or (time, height, width).
        strides: One number, or one for each dimension; by default the kernel's size.
        padding: One number, or for each dimension a number or a pair (before, after). It is never the largest value.

    Examples:
        >>> nn.MaxPool((1, 3), 2, padding=(0, 1))(-jnp.arange(5.0).reshape(1, 1, 5, 1) - 1).ravel().tolist()
        [-1.0, -2.0, -4.0]
    """

    def __init__(self, kernel_size: Sequence[int], strides: Ints | None = None, *, padding: Padding = 0) -> None:
        # A window that reaches into the padding holds the edge too, so copies of the edge change no maximum.
        super().__init__(kernel_size, strides, padding, "replicate")
        if any(max(window.padding) >= window.kernel for window in self._windows):
            raise ValueError(f"padding={padding!r} must be less than kernel_size={kernel_size}, or a window is empty.")

    def _pool(self, block: jax.Array) -> jax.Array:
        if block.dtype == bool:
            return self._reduce(block, False, lax.bitwise_or)
        lowest = jnp.iinfo(block.dtype).min if jnp.issubdtype(block.dtype, jnp.integer) else -math.inf
        return self._reduce(block, lowest, lax.max)


class AvgPool(_Pooling):
    """Averages each window, padding included, as `torch.nn.AvgPool2d` and `AvgPool3d` do. Sums are in float32.

    Args:
        kernel_size: (height, width) or (time, height, width).
        strides: One number, or one for each dimension; by default the kernel's size.
        padding: One number, or for each dimension a number or a pair (before, after).
        padding_mode: What fills the padding, as for `Conv`.

    Examples:
        >>> nn.AvgPool((1, 2))(jnp.arange(5.0).reshape(1, 1, 5, 1)).ravel().tolist()
        [0.5, 2.5]
    """

    def __init__(
        self,
        kernel_size: Sequence[int],
        strides: Ints | None = None,
        *,
        padding: Padding = 0,
        padding_mode: str | Sequence[str] = "zeros",
    ) -> None:
        super().__init__(kernel_size, strides, padding, padding_mode)

    def advance(self, x: Video, state: State, step: Step) -> tuple[NewVideo, State]:
        return super().advance(as_float(x), state, step)

    def _pool(self, block: jax.Array) -> jax.Array:
        sums = self._reduce(block.astype(jnp.promote_types(block.dtype, jnp.float32)), 0, lax.add)
        return (sums / math.prod(self.kernel_size)).astype(block.dtype)
