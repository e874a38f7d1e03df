"""The window plan against brute force: pad the row numbers with NumPy, and slide a window over them."""

import math
import random

import numpy as np
import pytest

from jaxvae.parallel.windows._window import PADDING_MODES, Window, plan_window

ZERO = -1000
NUMPY_MODES = {"replicate": "edge", "reflect": "reflect", "circular": "wrap"}


def random_case(rng):
    size, mode = rng.randint(1, 24), rng.choice(PADDING_MODES)
    widest = min(5, {"reflect": size - 1, "circular": size}.get(mode, 5))
    padding = rng.randint(0, widest), rng.randint(0, widest)
    return size, rng.randint(1, 9), Window(rng.randint(1, 5), rng.randint(1, 4), rng.randint(1, 3), padding, mode)


def padded(rows, padding, mode):
    options = {"constant_values": ZERO} if mode == "zeros" else {"mode": NUMPY_MODES[mode]}
    return [None if row == ZERO else row for row in np.pad(rows, padding, **options).tolist()]


def slide(rows, window):
    starts = range(0, len(rows) - window.reach + 1, window.stride)
    return [tuple(rows[start : start + window.reach : window.dilation]) for start in starts]


def planned_taps(size, devices, window, history=None):
    """The rows that each result reads when every device slides the window over what the plan gives it."""
    plan, taps = plan_window(size, devices, window, history), []
    assert (plan.block, plan.out_block) == (math.ceil(size / devices), math.ceil(plan.out_size / devices))
    for d in range(devices):
        local = [row if row < size else None for row in range(d * plan.block, (d + 1) * plan.block)]
        mine = slide([*plan.before[d], *(local if plan.body is None else plan.body[d]), *plan.after[d]], window)
        assert len(mine) == plan.out_block
        taps += mine
    for part in (plan.before, plan.body or [()], plan.after):
        assert len({len(rows) for rows in part}) == 1, "every device runs one program"
        assert all(row is None or -(history or 0) <= row < size for rows in part for row in rows), "padding is read"
    return taps[: plan.out_size], plan


def test_every_result_reads_the_rows_that_brute_force_reads():
    rng = random.Random(0)
    for size, devices, window in (random_case(rng) for _ in range(4000)):
        expected = slide(padded(range(size), window.padding, window.mode), window)
        assert planned_taps(size, devices, window)[0] == expected, (size, devices, window)


def test_chunks_with_history_read_what_the_whole_clip_reads():
    rng = random.Random(1)
    for _ in range(1500):
        kernel, dilation, mode = rng.randint(1, 4), rng.randint(1, 2), rng.choice(["zeros", "replicate"])
        stride, front = rng.randint(1, (kernel - 1) * dilation + 1), rng.randint(0, 4)
        window, devices = Window(kernel, stride, dilation, (front, 0), mode), rng.randint(1, 5)
        chunks, taps, history, start = [rng.randint(1, 7) for _ in range(3)], [], None, 0
        for size in chunks:
            # Negative rows count back into the history, as Python's indices do.
            frames = dict(enumerate([*(history or []), *range(start, start + size)], -len(history or [])))
            local, plan = planned_taps(size, devices, window, None if history is None else len(history))
            taps += [tuple(map(frames.get, rows)) for rows in local]
            history, start = [frames.get(row) for row in plan.unfinished], start + size
        assert taps == slide(padded(range(start), (front, 0), mode), window), (chunks, devices, window)


@pytest.mark.parametrize("size", [64, 60, 5])
def test_a_same_size_convolution_moves_only_its_halo(size):
    plan = plan_window(size, 8, Window(3, padding=(1, 1)))
    assert plan.body is None
    assert {len(rows) for rows in plan.before + plan.after} == {1}


def test_mistakes_are_named():
    with pytest.raises(ValueError, match=r"at least 3 rows.* there are 2"):
        plan_window(2, 2, Window(3, padding=(2, 0), mode="reflect"))
    with pytest.raises(ValueError, match="'wrap' is unknown"):
        Window(mode="wrap")
    with pytest.raises(ValueError, match="padding at least 0"):
        Window(padding=(-1, 0))
