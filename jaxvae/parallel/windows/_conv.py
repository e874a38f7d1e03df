"""The convolution of a global video: plans the windows, exchanges halos and history, and calls one device's kernel."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxvae.kernels.conv import choose
from jaxvae.kernels.conv.notes import Affine, Interior, Notes, known_relu
from jaxvae.kernels.conv.problem import Operands, Problem, Result, Weights, activate, has_rectified, join
from jaxvae.parallel.mesh import HEIGHT, TIME, WIDTH, settings
from jaxvae.parallel.windows._blocks import fill_blocks, line, per_device, strip_filler
from jaxvae.parallel.windows._halo import fetch, fetch_together, whole_window, window_parts
from jaxvae.parallel.windows._window import Rows, Window, WindowPlan, plan_window


def convolve(
    x: jax.Array,
    weights: Weights,
    windows: tuple[Window, Window, Window],
    *,
    notes: Notes,
    history: jax.Array | None = None,
    last: bool = True,
    residual: jax.Array | None = None,
    **options: Any,
) -> Result:
    """Convolves one chunk of a clip. `options` are fields of `Problem`: norms, groups, upsampling and precision.

    `history` is what the call on the previous chunk returned, or None at the clip's start. It keeps its filler, and
    where time is split only the first device's block counts. Unless this is the `last` chunk, the padding at the end
    of time is left out and the result carries the next history.
    """
    layout = settings().layout
    time_window = windows[0] if last else dataclasses.replace(windows[0], padding=(windows[0].padding[0], 0))
    remembered = None if history is None else history.shape[TIME] // layout.counts[TIME]
    stream = plan_window(x.shape[TIME], layout.counts[TIME], time_window, remembered)
    if history is None and x.shape[TIME] == stream.out_size == 1:
        weights, time_window = _single_frame(weights, time_window)
    windows = (time_window, windows[1], windows[2])
    time = plan_window(x.shape[TIME], layout.counts[TIME], time_window, remembered)
    rows, columns = (plan_window(x.shape[d], layout.counts[d], windows[d - 1]) for d in (HEIGHT, WIDTH))
    if not (rows.out_size and columns.out_size) or (last and history is None and not time.out_size):
        raise ValueError(
            f"An input of {x.shape[1:4]} (time, height, width) is smaller than the kernel's reach of "
            f"{tuple(w.reach for w in windows)}, padding included. Use a larger input or more padding."
        )

    # The kernel adds a border of zeros itself; every other border and halo is fetched.
    fetched = [layout.counts[d] > 1 or (w.mode != "zeros" and any(w.padding)) for d, w in enumerate(windows, 1)]
    problem = Problem(
        positions=(layout.block(x.shape)[0], time.out_block, rows.out_block, columns.out_block),
        kernel_shape=weights.kernel.shape,
        dtype=x.dtype,
        target=settings().target,
        padding=((0, 0), *((0, 0) if f else w.padding for f, w in zip(fetched[1:], windows[1:], strict=True))),
        minor=history is None and not last and x.shape[TIME] == 1,
        halos=(len(rows.before[0]), len(rows.after[0])) if fetched[1] else (0, 0),
        strides=(windows[0].stride, windows[1].stride, windows[2].stride),
        dilation=(windows[0].dilation, windows[1].dilation, windows[2].dilation),
        bounded=notes.bound is not None,
        **options,
    )
    exchange = _Exchange(
        problem,
        time,
        rows if fetched[1] else None,
        columns if fetched[2] else None,
        () if last else stream.unfinished,
        None if any(count > 1 for count in layout.counts[TIME:]) else _border(windows),
    )
    if not time.out_size:
        empty = jnp.zeros((*exchange.out_shape(x, rows, columns), problem.out_channels), x.dtype)
        return Result(empty, None, per_device(exchange.remember_only, (fill_blocks(x), history), weights.gain))

    choice = choose(problem if exchange.in_place else exchange.normed_problem, settings().implementation)
    scale = 2 if problem.upsample else 1
    shape = exchange.out_shape(x, rows, columns)
    if residual is not None:
        if residual.shape[:4] != shape:
            raise ValueError(f"A Residual's block gives shape {shape}, but its shortcut gives {residual.shape[:4]}.")
        residual = fill_blocks(residual, (*problem.positions[:2], *(size * scale for size in problem.positions[2:])))

    blocks = fill_blocks(x)
    # Most notes describe the video alone, without the filler or the copies that the kernel may get instead.
    is_itself = (exchange.in_place or exchange.has_interior) and blocks.shape == x.shape
    notes = notes._replace(moments=None) if is_itself else Notes(bound=notes.bound)

    def local(videos: tuple[Any, ...], shared: tuple[Weights, Any]) -> Result:
        (x, history, residual, notes), (weights, packed) = videos, shared
        operands, next_history = exchange.operands(x, history, weights.gain)
        notes = notes._replace(interior=exchange.interior(x, history, weights.gain))
        result = choice.run(operands._replace(residual=residual, notes=notes), weights, packed)
        if exchange.kernel_remembers(operands):
            return result
        if exchange.has_interior and next_history is not None and choice.back_end.twin(problem) is not None:
            # Or XLA makes every layer's history at the chunk's end, and keeps all their inputs until then.
            videos, next_history = jax.lax.optimization_barrier((result[:2], next_history))
            result = result._replace(raw=videos[0], activated=videos[1])
        return result._replace(history=next_history)

    result = per_device(local, (blocks, history, residual, _for_each_device(notes)), (weights, choice.pack(weights)))
    raw, activated = (None if y is None else strip_filler(y, shape) for y in result[:2])
    if raw is not None and has_rectified(choice.method):
        activated = known_relu(raw)
    notes = jax.lax.stop_gradient(result.notes)
    notes = notes._replace(moments=notes.moments and notes.moments.merged())
    has_filler = result.raw is not None and result.raw.shape[:4] != shape
    return Result(raw, activated, result.history, Notes() if has_filler else notes)


def _for_each_device(notes: Notes) -> Notes:
    """Repeats what holds for a whole sample, so that it can be split as a video is."""

    def repeat(y: jax.Array) -> jax.Array:
        return jnp.broadcast_to(y, (len(y), *settings().layout.counts[TIME:], y.shape[-1]))

    source = notes.source
    if isinstance(source, Affine):
        source = dataclasses.replace(source, scale=repeat(source.scale), shift=repeat(source.shift))
    return notes._replace(source=source, bound=None if notes.bound is None else fill_blocks(repeat(notes.bound)))


def _border(windows: tuple[Window, Window, Window]) -> str | None:
    """The mode of a border of one pixel, if it is one that a kernel can make."""
    rows, columns = windows[1:]
    return rows.mode if rows == columns and rows.padding == (1, 1) and rows.mode != "circular" else None


def _single_frame(weights: Weights, window: Window) -> tuple[Weights, Window]:
    """A lone frame meets only zeros or copies of itself, so one time tap does: its own, or the sum of all."""
    kernel = weights.kernel
    tap, off_grid = divmod(window.padding[0], window.dilation)
    if window.mode == "replicate":
        return weights._replace(kernel=kernel.sum(0, keepdims=True)), Window()
    if window.mode == "zeros" and not off_grid and tap < window.kernel:
        return weights._replace(kernel=kernel[tap : tap + 1]), Window()
    return weights, window


@dataclasses.dataclass(frozen=True)
class _Exchange:
    """Turns one device's block into the kernel's operands. A plan of None leaves that border to the kernel."""

    problem: Problem
    time: WindowPlan
    rows: WindowPlan | None
    columns: WindowPlan | None
    unfinished: tuple[int | None, ...]
    border: str | None
    """None unless each device has whole samples."""

    @property
    def in_place(self) -> bool:
        """Whether the block reaches the kernel uncopied, so that the kernel may as well apply the norm."""
        if self.problem.minor or self._is_padded_past_reach:  # A first frame is normed here, to start the history.
            return False
        alone_in_time = len(self.time.before) == 1 and not self.time.after[0]
        return alone_in_time and self.columns is None and (self.rows is None or self.rows.body is None)

    @property
    def _is_padded_past_reach(self) -> bool:
        """The kernels take no more history than their first window spans, so this goes in with the new frames."""
        return self.problem.is_dense_3x3 and len(self.time.before[0]) >= self.problem.taps[0]

    @property
    def has_interior(self) -> bool:
        """Whether the copy only adds what a kernel can make as it reads: a border, and repeats of the last frame."""
        if self.in_place or self.border is None or self.problem.minor or not self.problem.is_dense_3x3:
            return False
        only_repeats = self.time.body is None and set(self.time.after[0]) <= {self.time.block - 1}
        return self.time.block > 0 and only_repeats and not self._is_padded_past_reach

    @property
    def normed_problem(self) -> Problem:
        return dataclasses.replace(self.problem, normed=True, has_interior=self.has_interior)

    def interior(self, x: jax.Array, history: jax.Array | None, gain: jax.Array | None) -> Interior | None:
        if self.border is None or not self.has_interior:
            return None
        before = self._normed_frames(x, history, gain, self.time.before)
        return jax.lax.stop_gradient(Interior(x, before, self.border, self.problem.normed))

    def _normed_frames(
        self, x: jax.Array, history: jax.Array | None, gain: jax.Array | None, frames: Sequence[Rows]
    ) -> jax.Array | None:
        """Norms only these, so that XLA can drop the norm of the rest."""
        return fetch_together([x], line(TIME), frames, lambda some: activate(self.problem, some, gain), history)

    def out_shape(self, x: jax.Array, rows: WindowPlan, columns: WindowPlan) -> tuple[int, ...]:
        scale = 2 if self.problem.upsample else 1
        return x.shape[0], self.time.out_size, rows.out_size * scale, columns.out_size * scale

    def kernel_remembers(self, operands: Operands) -> bool:
        return self.in_place and operands.history is not None and operands.history.shape[TIME] == len(self.unfinished)

    def remember(self, normed: jax.Array, history: jax.Array | None) -> jax.Array | None:
        """Sends the frames that the next chunk needs to the first device along time."""
        nothing = (None,) * len(self.unfinished)
        return fetch(normed, line(TIME), [self.unfinished] + [nothing] * (len(self.time.before) - 1), history)

    def remember_only(self, blocks: tuple[jax.Array, jax.Array | None], gain: jax.Array | None) -> jax.Array | None:
        return self.remember(activate(self.problem, blocks[0], gain), blocks[1])

    def operands(
        self, x: jax.Array, history: jax.Array | None, gain: jax.Array | None
    ) -> tuple[Operands, jax.Array | None]:
        """The operands, and the next history. What the kernel makes unnecessary, XLA drops."""
        normed = activate(self.problem, x, gain)
        if self.has_interior:
            next_history = self._normed_frames(x, history, gain, [self.unfinished])
        else:
            next_history = self.remember(normed, history)
        before, body, after = window_parts(normed, line(TIME), self.time, history)
        if self._is_padded_past_reach:
            before, body = None, join(TIME, before, body)
        body = join(TIME, body, after) if self.columns is None else _widened(body, after, self.columns)
        if self.columns is not None:
            before = None if before is None else whole_window(before, line(WIDTH), self.columns)
        if self.rows is not None and self.rows.body is not None:
            body = whole_window(body, line(HEIGHT), self.rows)
            before = None if before is None else whole_window(before, line(HEIGHT), self.rows)
        body = x if self.in_place else body

        def frames(new: jax.Array, old: jax.Array | None = None) -> jax.Array:
            return join(TIME, old, activate(self.problem, new, gain) if self.in_place else new)

        def halo(rows: Any) -> jax.Array | None:
            """The rows of the history and of the new frames travel as one message."""
            return fetch_together([body] if before is None else [body, before], line(HEIGHT), rows, frames)

        above, below = (None, None) if self.rows is None else (halo(self.rows.before), halo(self.rows.after))
        return Operands(body, before, above, below), next_history


def _widened(body: jax.Array, after: jax.Array | None, columns: WindowPlan) -> jax.Array:
    """`[body, after]` along time with its column halos, in one copy: XLA pads much faster than it concatenates."""
    if columns.body is not None:
        return whole_window(join(TIME, body, after), line(WIDTH), columns)
    frames, width, margin = body.shape[TIME], body.shape[WIDTH], len(columns.before[0])
    parts = [body] if after is None else [body, after]
    left, right = (
        fetch_together(parts, line(WIDTH), rows, lambda *edges: join(TIME, *edges))
        for rows in (columns.before, columns.after)
    )
    extra = 0 if after is None else after.shape[TIME]
    y = jnp.pad(body, ((0, 0), (0, extra), (0, 0), (margin, len(columns.after[0])), (0, 0)))
    for part, frame, column in (after, frames, margin), (left, 0, 0), (right, 0, margin + width):
        if part is not None:
            y = jax.lax.dynamic_update_slice(y, part, (0, frame, 0, column, 0))
    return y
