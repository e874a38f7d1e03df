"""Gathers what one device's convolution reads: its history, its halos and its border."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxvae.kernels.conv.fusion_hints import Interior
from jaxvae.kernels.conv.problem import Operands, Problem, activate, join
from jaxvae.parallel.mesh import HEIGHT, TIME, WIDTH
from jaxvae.parallel.windows._blocks import line
from jaxvae.parallel.windows._halo import fetch, fetch_together, whole_window, window_parts
from jaxvae.parallel.windows._window import Rows, WindowPlan


@dataclasses.dataclass(frozen=True)
class Exchange:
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
