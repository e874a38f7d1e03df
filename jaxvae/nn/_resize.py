"""Layers that resize a video. They run per device, because XLA would gather a split axis to differentiate them."""

import math
import numbers
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxvae.nn._geometry import check_streams
from jaxvae.nn._layer import Layer, NewVideo, State, Step, Video, as_float, is_whole
from jaxvae.parallel.mesh import HEIGHT, TIME, WIDTH, constrain
from jaxvae.parallel.windows import Window, delay, map_windows, take

_METHODS = ("linear", "nearest")


class Resize(Layer):
    """Resizes by `factors`, as `torch.nn.functional.interpolate` does with `scale_factor`: with no antialiasing.

    Args:
        factors: Any positive numbers, for (height, width) or (time, height, width). A size becomes
            `floor(size * factor)`. Only a whole factor in time can be streamed.
        method: "linear", which is PyTorch's bilinear and trilinear and is computed in float32, or "nearest".
        align_corners: Whether, for "linear", the centres of the outermost pixels coincide, not their outer edges.

    Examples:
        >>> nn.Resize((1, 2), method="linear")(jnp.array([0.0, 4.0]).reshape(1, 1, 2, 1)).ravel().tolist()
        [0.0, 1.0, 3.0, 4.0]
    """

    def __init__(self, factors: Sequence[float], method: str = "linear", *, align_corners: bool = False) -> None:
        is_valid = isinstance(factors, Sequence) and len(factors) in (2, 3)
        if not is_valid or not all(isinstance(f, numbers.Real) and 0 < f < math.inf for f in factors):
            raise ValueError(f"factors={factors!r} must be two or three positive numbers, like (2, 2).")
        if method not in _METHODS:
            raise ValueError(f"method={method!r} is unknown; choose one of {_METHODS}, in any number of dimensions.")
        if align_corners and method != "linear":
            raise ValueError(f"align_corners=True needs method='linear', not {method!r}.")
        self.factors = (1,) * (3 - len(factors)) + tuple(factors)
        self.method, self.align_corners = method, align_corners

    def advance(self, x: Video, state: State, step: Step) -> tuple[NewVideo, State]:
        check_streams(self, step)
        y = x = as_float(x) if self.method == "linear" else x
        factor, results = self.factors[0], self._results(x, TIME) if is_whole(step) else None
        if results is None:
            # The results beyond a frame's centre wait for the next frame, and so need their own again.
            waiting = int(factor) // 2 if self.method == "linear" else 0
            y, _ = delay(x, state, 0)
            start = 0 if state is None else int(factor) - waiting
            results = range(start, y.shape[TIME] * int(factor) - (0 if step.last else waiting))
            state = delay(y, None, 1)[1] if waiting and not step.last else None
        y = self._along(y, TIME, results)
        for dimension in (HEIGHT, WIDTH):
            y = self._along(y, dimension, self._results(y, dimension))
        return y.astype(x.dtype), state

    def _results(self, x: jax.Array, dimension: int) -> range:
        size, factor = x.shape[dimension], self.factors[dimension - TIME]
        if size * factor < 1:
            raise ValueError(f"factors={self.factors} leave nothing of shape {x.shape}. Use a larger input.")
        return range(math.floor(size * factor))

    def _along(self, x: jax.Array, dimension: int, results: range) -> jax.Array:
        size, factor, index = x.shape[dimension], self.factors[dimension - TIME], np.array(results)
        if factor == 1 or (self.method == "linear" and factor % 1 and len(results) == size):  # PyTorch copies these.
            return x
        if self.method == "nearest":
            # PyTorch rounds the inverse to float32, which decides the positions that fall on an edge.
            rows = index // factor if factor % 1 == 0 else np.float32(index) * np.float32(1 / factor)
            return take(x, dimension, np.minimum(rows.astype(int), size - 1).tolist())
        position = index * (size - 1) / max(len(index) - 1, 1) if self.align_corners else (index + 0.5) / factor - 0.5
        before, share = np.divmod(np.clip(position, 0, size - 1), 1)
        wide = jnp.promote_types(x.dtype, jnp.float32)
        near, far = (take(x, dimension, rows.astype(int).tolist()) for rows in (before, before + (share > 0)))
        share = share.astype(wide).reshape([-1 if axis == dimension else 1 for axis in range(5)])
        return constrain(near.astype(wide) * (1 - share) + far.astype(wide) * share)

    @property
    def _lag(self) -> int | None:
        return 0 if self.factors[0] == 1 else None

    def _stream_refusal(self) -> str | None:
        if self.factors[0] % 1:
            return f"its factor of {self.factors[0]} in time is not whole. To shorten a clip, use AvgPool"
        if self.align_corners and self.factors[0] != 1:
            return "with align_corners=True, every frame's position depends on the length of the clip"
        return None


class Upsample(Layer):
    """Upsamples by repeating the nearest neighbour.

    Args:
        factors: Whole numbers for (height, width) or (time, height, width).

    Examples:
        >>> nn.Upsample((1, 2))(jnp.arange(2).reshape(1, 1, 2, 1)).ravel().tolist()
        [0, 0, 1, 1]
    """

    def __init__(self, factors: Sequence[int] = (2, 2)) -> None:
        if not isinstance(factors, Sequence) or len(factors) not in (2, 3) or min(factors) < 1:
            raise ValueError(f"factors={factors!r} must be two or three whole numbers, like (2, 2).")
        self.factors = (1,) * (3 - len(factors)) + tuple(factors)

    @property
    def _lag(self) -> int | None:
        return 0 if self.factors[0] == 1 else None

    def advance(self, x: Video, state: State, step: Step) -> tuple[NewVideo, State]:
        def repeat(block: jax.Array) -> jax.Array:
            for axis, factor in enumerate(self.factors, 1):
                block = block.repeat(factor, axis)
            return block

        return map_windows(repeat, x, scale=self.factors), None


class RepeatFrames(Layer):
    """Doubles time by repeats. The first frame stays single, unless `even_doubles_all` and the count is even."""

    def __init__(self, *, even_doubles_all: bool = False) -> None:
        self.even_doubles_all = even_doubles_all

    def advance(self, x: Video, state: State, step: Step) -> tuple[NewVideo, State]:
        frames = x.shape[TIME]
        lone = frames % 2 if self.even_doubles_all else step.first
        return take(x, TIME, [i // 2 for i in range(lone, 2 * frames)]), None


class AverageFrames(Layer):
    """Halves time by averaging pairs of frames. Of an odd count, the first stays alone."""

    def advance(self, x: Video, state: State, step: Step) -> tuple[NewVideo, State]:
        def average(block: jax.Array) -> jax.Array:
            return block.reshape(len(block), -1, 2, *block.shape[2:]).mean(2)

        pairs = Window(2, stride=2, padding=(x.shape[TIME] % 2, 0), mode="replicate")
        return map_windows(average, x, (pairs, Window(), Window())), None
