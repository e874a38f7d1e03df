"""The convolution of a global video: plans the windows, exchanges halos and history, and calls one device's kernel."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxvae.kernels.conv import choose
from jaxvae.kernels.conv.fusion_hints import Affine, FusionHints, known_relu
from jaxvae.kernels.conv.problem import Problem, Result, Weights, has_rectified
from jaxvae.parallel.mesh import HEIGHT, TIME, WIDTH, settings
from jaxvae.parallel.windows._blocks import pad_to_blocks, per_device, strip_padding
from jaxvae.parallel.windows._exchange import Exchange
from jaxvae.parallel.windows._window import Window, plan_window


def convolve(
    x: jax.Array,
    weights: Weights,
    windows: tuple[Window, Window, Window],
    *,
    hints: FusionHints,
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
        bounded=hints.bound is not None,
        **options,
    )
    exchange = Exchange(
        problem,
        time,
        rows if fetched[1] else None,
        columns if fetched[2] else None,
        () if last else stream.unfinished,
        None if any(count > 1 for count in layout.counts[TIME:]) else _border(windows),
    )
    if not time.out_size:
        empty = jnp.zeros((*exchange.out_shape(x, rows, columns), problem.out_channels), x.dtype)
        return Result(empty, None, per_device(exchange.remember_only, (pad_to_blocks(x), history), weights.gain))

    choice = choose(problem if exchange.in_place else exchange.normed_problem, settings().implementation)
    scale = 2 if problem.upsample else 1
    shape = exchange.out_shape(x, rows, columns)
    if residual is not None:
        if residual.shape[:4] != shape:
            raise ValueError(f"A Residual's block gives shape {shape}, but its shortcut gives {residual.shape[:4]}.")
        residual = pad_to_blocks(residual, (*problem.positions[:2], *(size * scale for size in problem.positions[2:])))

    blocks = pad_to_blocks(x)
    # Most notes describe the video alone, without the filler or the copies that the kernel may get instead.
    is_itself = (exchange.in_place or exchange.has_interior) and blocks.shape == x.shape
    hints = hints._replace(moments=None) if is_itself else FusionHints(bound=hints.bound)

    def local(videos: tuple[Any, ...], shared: tuple[Weights, Any]) -> Result:
        (x, history, residual, hints), (weights, packed) = videos, shared
        operands, next_history = exchange.operands(x, history, weights.gain)
        hints = hints._replace(interior=exchange.interior(x, history, weights.gain))
        result = choice.run(operands._replace(residual=residual, hints=hints), weights, packed)
        if exchange.kernel_remembers(operands):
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

    result = per_device(local, (blocks, history, residual, _for_each_device(hints)), (weights, choice.pack(weights)))
    raw, activated = (None if y is None else strip_padding(y, shape) for y in result[:2])
    if raw is not None and has_rectified(choice.method):
        activated = known_relu(raw)
    hints = jax.lax.stop_gradient(result.hints)
    hints = hints._replace(moments=hints.moments and hints.moments.merged())
    has_filler = result.raw is not None and result.raw.shape[:4] != shape
    return Result(raw, activated, result.history, FusionHints() if has_filler else hints)


def _for_each_device(hints: FusionHints) -> FusionHints:
    """Repeats what holds for a whole sample, so that it can be split as a video is."""

    def repeat(y: jax.Array) -> jax.Array:
        return jnp.broadcast_to(y, (len(y), *settings().layout.counts[TIME:], y.shape[-1]))

    source = hints.source
    if isinstance(source, Affine):
        source = dataclasses.replace(source, scale=repeat(source.scale), shift=repeat(source.shift))
    return hints._replace(source=source, bound=None if hints.bound is None else pad_to_blocks(repeat(hints.bound)))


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
