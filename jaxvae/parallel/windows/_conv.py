"""Convolves a whole video: plans the windows, exchanges halos and history, and calls each device's kernel."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from jaxvae.kernels.conv import choose
from jaxvae.kernels.conv.fusion_hints import Affine, FusionHints, Interior, known_relu
from jaxvae.kernels.conv.pointwise import Pointwise
from jaxvae.kernels.conv.problem import Operands, Problem, Result, Weights, activate, applies_relu, join
from jaxvae.kernels.fused_conv import fuse
from jaxvae.parallel.mesh import HEIGHT, TIME, WIDTH, settings
from jaxvae.parallel.windows._blocks import pad_to_blocks, per_device, split_axis, strip_padding
from jaxvae.parallel.windows._halo import fetch, fetch_together, to_first_device, whole_window, window_parts
from jaxvae.parallel.windows._window import Rows, Window, WindowPlan, plan_window


def convolve(
    x: jax.Array,
    weights: Weights,
    windows: tuple[Window, Window, Window],
    *,
    hints: FusionHints,
    pointwise: Pointwise = Pointwise(),  # noqa: B008
    history: jax.Array | None = None,
    last: bool = True,
    residual: jax.Array | None = None,
    **options: Any,
) -> Result:
    """Convolves one chunk of a clip. `options` are fields of `Problem`: norms, groups, upsampling and precision.

    `history` is what the call on the previous chunk returned, or None at the clip's start. It stays padded to whole
    blocks, and where time is split only the first device's block counts. Unless this is the `last` chunk, the window's
    padding at the end of time is left out and the result carries the next history.
    """
    layout = settings().layout
    time_window = windows[0] if last else dataclasses.replace(windows[0], padding=(windows[0].padding[0], 0))
    history_frames = None if history is None else history.shape[TIME] // layout.counts[TIME]
    stream = plan_window(x.shape[TIME], layout.counts[TIME], time_window, history_frames)
    if history is None and x.shape[TIME] == stream.out_size == 1:
        weights, time_window = _single_frame(weights, time_window)
    windows = (time_window, windows[1], windows[2])
    time = plan_window(x.shape[TIME], layout.counts[TIME], time_window, history_frames)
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
        bounded=hints.bound is not None,
        **options,
    )
    exchange = _HaloExchange(
        problem,
        time,
        rows if fetched[1] else None,
        columns if fetched[2] else None,
        () if last else stream.unfinished,
        None if any(count > 1 for count in layout.counts[TIME:]) else _border(problem, windows),
    )
    if not time.out_size:
        empty = jnp.zeros(
            (*exchange.out_shape(x, rows, columns), pointwise.out_channels(problem.out_channels)), x.dtype
        )
        return Result(empty, None, per_device(exchange.history_only, (pad_to_blocks(x), history), weights.gain))

    choice = choose(problem if exchange.in_place else exchange.normed_problem, settings().implementation)
    fused = fuse(choice, pointwise, settings().implementation)
    scale = 2 if problem.upsample else 1
    shape = exchange.out_shape(x, rows, columns)
    if residual is not None:
        if residual.shape[:4] != shape:
            raise ValueError(f"A Residual's block gives shape {shape}, but its shortcut gives {residual.shape[:4]}.")
        residual = pad_to_blocks(residual, (*problem.positions[:2], *(size * scale for size in problem.positions[2:])))

    blocks = pad_to_blocks(x)
    # Most hints describe the video alone, without the padding or the copies that the kernel may get instead.
    is_itself = (exchange.in_place or exchange.has_interior) and blocks.shape == x.shape
    hints = hints._replace(moments=None) if is_itself else FusionHints(bound=hints.bound)

    def local(videos: PyTree, weights: Weights, packed: PyTree) -> Result:
        x, history, residual, hints = videos
        operands, next_history = exchange.operands(x, history, weights.gain)
        hints = hints._replace(interior=exchange.interior(x, history, weights.gain))
        result = fused.run(operands._replace(residual=residual, hints=hints), weights, packed)
        if exchange.kernel_updates_history(operands):
            return result
        if (
            exchange.has_interior
            and next_history is not None
            and choice.back_end.gradient_reference(problem) is not None
        ):
            # Or XLA makes every layer's history at the chunk's end, and keeps all their inputs until then.
            videos, next_history = jax.lax.optimization_barrier((result[:2], next_history))
            result = result._replace(raw=videos[0], activated=videos[1])
        return result._replace(history=next_history)

    result = per_device(local, (blocks, history, residual, _for_each_device(hints)), weights, fused.pack(weights))
    raw, activated = (None if y is None else strip_padding(y, shape) for y in result[:2])
    if raw is not None and applies_relu(choice.method):
        activated = known_relu(raw)
    hints = jax.lax.stop_gradient(result.hints)
    hints = hints._replace(moments=hints.moments and hints.moments.merged())
    is_padded = result.raw is not None and result.raw.shape[:4] != shape
    return Result(raw, activated, result.history, FusionHints() if is_padded else hints)


def _for_each_device(hints: FusionHints) -> FusionHints:
    """Repeats the hints that hold for a whole sample, so that they can be split as a video is."""

    def repeat(y: jax.Array) -> jax.Array:
        return jnp.broadcast_to(y, (len(y), *settings().layout.counts[TIME:], y.shape[-1]))

    source = hints.source
    if isinstance(source, Affine):
        source = dataclasses.replace(source, scale=repeat(source.scale), shift=repeat(source.shift))
    return hints._replace(source=source, bound=None if hints.bound is None else pad_to_blocks(repeat(hints.bound)))


def _border(problem: Problem, windows: tuple[Window, Window, Window]) -> str | None:
    """Returns the padding mode, if the windows have a border of one pixel that a kernel can make."""
    rows, columns = windows[1:]
    paddings = ((1, 1), (0, 1)) if problem.is_strided_3d else ((1, 1),) if problem.is_dense_3x3 else ()
    return rows.mode if rows == columns and rows.padding in paddings and rows.mode != "circular" else None


def _single_frame(weights: Weights, window: Window) -> tuple[Weights, Window]:
    """Reduces the kernel to one time tap, since a lone frame meets only zeros or copies of itself."""
    kernel = weights.kernel
    tap, off_grid = divmod(window.padding[0], window.dilation)
    if window.mode == "replicate":
        return weights._replace(kernel=kernel.sum(0, keepdims=True)), Window()
    if window.mode == "zeros" and not off_grid and tap < window.kernel:
        return weights._replace(kernel=kernel[tap : tap + 1]), Window()
    return weights, window


@dataclasses.dataclass(frozen=True)
class _HaloExchange:
    """Turns one device's block into the kernel's operands. A plan of None leaves that border to the kernel."""

    problem: Problem
    time: WindowPlan
    rows: WindowPlan | None
    columns: WindowPlan | None
    unfinished: tuple[int | None, ...]
    """The frames that the next chunk needs as its history."""
    border: str | None
    """The padding mode of a border that the kernel can make; None unless each device has whole samples."""

    @property
    def in_place(self) -> bool:
        """Whether the block reaches the kernel uncopied, so that the kernel may as well apply the norm."""
        if self.problem.minor or self._is_padded_past_reach:  # A first frame is normed here, to start the history.
            return False
        alone_in_time = len(self.time.before) == 1 and not self.time.after[0]
        return alone_in_time and self.columns is None and (self.rows is None or self.rows.body is None)

    @property
    def _is_padded_past_reach(self) -> bool:
        """Whether there is more history than the first window spans. Kernels take that with the new frames instead."""
        return self.problem.is_dense_3x3 and len(self.time.before[0]) >= self.problem.taps[0]

    @property
    def has_interior(self) -> bool:
        """Whether the copy only adds what a kernel can make as it reads: a border, and repeats of the last frame."""
        if self.in_place or self.border is None or self.problem.minor:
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
        """Fetches some frames and norms only those, so that XLA can drop the norm of the rest."""
        return fetch_together([x], split_axis(TIME), frames, lambda some: activate(self.problem, some, gain), history)

    def out_shape(self, x: jax.Array, rows: WindowPlan, columns: WindowPlan) -> tuple[int, ...]:
        scale = 2 if self.problem.upsample else 1
        return x.shape[0], self.time.out_size, rows.out_size * scale, columns.out_size * scale

    def kernel_updates_history(self, operands: Operands) -> bool:
        return self.in_place and operands.history is not None and operands.history.shape[TIME] == len(self.unfinished)

    def next_history(self, normed: jax.Array, history: jax.Array | None) -> jax.Array | None:
        """Sends the frames that the next chunk needs to the first device along time."""
        return fetch(normed, split_axis(TIME), to_first_device(self.unfinished, len(self.time.before)), history)

    def history_only(self, blocks: tuple[jax.Array, jax.Array | None], gain: jax.Array | None) -> jax.Array | None:
        return self.next_history(activate(self.problem, blocks[0], gain), blocks[1])

    def operands(
        self, x: jax.Array, history: jax.Array | None, gain: jax.Array | None
    ) -> tuple[Operands, jax.Array | None]:
        """Returns the kernel's operands and the next history. XLA drops whatever the kernel makes unnecessary."""
        normed = activate(self.problem, x, gain)
        if self.has_interior:
            next_history = self._normed_frames(x, history, gain, [self.unfinished])
        else:
            next_history = self.next_history(normed, history)
        before, body, after = window_parts(normed, split_axis(TIME), self.time, history)
        if self._is_padded_past_reach:
            before, body = None, join(TIME, before, body)
        body = join(TIME, body, after) if self.columns is None else _widened(body, after, self.columns)
        if self.columns is not None:
            before = None if before is None else whole_window(before, split_axis(WIDTH), self.columns)
        if self.rows is not None and self.rows.body is not None:
            body = whole_window(body, split_axis(HEIGHT), self.rows)
            before = None if before is None else whole_window(before, split_axis(HEIGHT), self.rows)
        body = x if self.in_place else body

        def frames(new: jax.Array, old: jax.Array | None = None) -> jax.Array:
            return join(TIME, old, activate(self.problem, new, gain) if self.in_place else new)

        def halo(rows: Sequence[Rows]) -> jax.Array | None:
            """Fetches these rows of the history and of the new frames in one message."""
            return fetch_together([body] if before is None else [body, before], split_axis(HEIGHT), rows, frames)

        above, below = (None, None) if self.rows is None else (halo(self.rows.before), halo(self.rows.after))
        return Operands(body, before, above, below), next_history


def _widened(body: jax.Array, after: jax.Array | None, columns: WindowPlan) -> jax.Array:
    """Joins `body` and `after` in time and adds the column halos, in one copy: XLA pads faster than it joins."""
    if columns.body is not None:
        return whole_window(join(TIME, body, after), split_axis(WIDTH), columns)
    frames, width, margin = body.shape[TIME], body.shape[WIDTH], len(columns.before[0])
    parts = [body] if after is None else [body, after]
    left, right = (
        fetch_together(parts, split_axis(WIDTH), rows, lambda *edges: join(TIME, *edges))
        for rows in (columns.before, columns.after)
    )
    extra = 0 if after is None else after.shape[TIME]
    y = jnp.pad(body, ((0, 0), (0, extra), (0, 0), (margin, len(columns.after[0])), (0, 0)))
    for part, frame, column in (after, frames, margin), (left, 0, 0), (right, 0, margin + width):
        if part is not None:
            y = jax.lax.dynamic_update_slice(y, part, (0, frame, 0, column, 0))
    return y
