"""Prints what a command says: progress on stderr, and results on stdout."""

import dataclasses
import json
import math
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import jax
import numpy as np
from tqdm import tqdm

# JAX does not promise these names of its events, so tests/cli/test_compile_cache.py checks each.
_COMPILED = "/jax/core/compile/backend_compile_duration"
_CACHE_HIT = "/jax/compilation_cache/cache_hits"
_LOWERED = "/jax/core/compile/jaxpr_to_mlir_module_duration"

_SECONDS_BETWEEN_LINES = 30


@dataclasses.dataclass
class Timing:
    """How long a command took, and how much of that it spent compiling."""

    seconds: float = 0.0
    compile_seconds: float = 0.0
    compilations: int = 0
    cache_hits: int = 0
    """How many of those were read from the compilation cache."""

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, of which {self.compile_seconds:.1f} s compiling"


@contextmanager
def timed() -> Iterator[Timing]:
    timing, start, spans, events = Timing(), time.perf_counter(), [], []

    def listen(event: str, start_time: float, end_time: float, **kwargs: object) -> None:
        if event in (_COMPILED, _LOWERED):
            spans.append((start_time, end_time, event))

    def count(event: str, **kwargs: object) -> None:
        events.append(event)

    jax.monitoring.register_event_time_span_listener(listen)
    jax.monitoring.register_event_listener(count)
    try:
        yield timing
    finally:
        jax.monitoring.unregister_event_time_span_listener(listen)
        jax.monitoring.unregister_event_listener(count)
        timing.cache_hits = events.count(_CACHE_HIT)
        timing.seconds, reached = time.perf_counter() - start, 0.0
        for begin, end, event in sorted(spans):  # Programs compile side by side, and that time counts once.
            timing.compilations += event == _COMPILED
            timing.compile_seconds += max(end - max(begin, reached), 0)
            reached = max(reached, end)


@dataclasses.dataclass
class PSNRMeter:
    """The peak signal-to-noise ratio of 8-bit frames, from the mean squared error over all of them."""

    squared_error: int = 0
    values: int = 0

    def add(self, original: np.ndarray, copy: np.ndarray) -> None:
        difference = np.subtract(original, copy, dtype=np.int16).ravel()
        self.squared_error += int(np.einsum("i,i", difference, difference, dtype=np.int64))
        self.values += difference.size

    @property
    def psnr(self) -> float:
        return 10 * math.log10(255**2 * self.values / self.squared_error) if self.squared_error else math.inf


def progress(label: str, total: int, unit: str = "frame", initial: int = 0) -> tqdm:
    """Returns a bar that shows only on a terminal, so that logs and scripts see results and errors alone."""
    return tqdm(desc=label, total=total, unit=unit, initial=initial, leave=False, disable=None, dynamic_ncols=True)


@contextmanager
def frame_progress(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with the frames done so far. The wait for the first is kept out of the bar's rate."""
    with progress(f"{label} (compiling)", total) as bar:

        def show(done: int) -> None:
            if bar.n == 0:
                bar.set_description_str(label, refresh=False)
                bar.reset()
            bar.update(done - bar.n)

        yield show


@contextmanager
def long_progress(label: str, total: int, unit: str, initial: int = 0) -> Iterator[Callable[..., None]]:
    """Yields a function of the count so far and any facts. They show as a bar, or in a log as a line now and then."""
    started = said = time.monotonic()
    with progress(label, total, unit, initial) as bar:

        def show(done: int, **facts: object) -> None:
            nonlocal said
            if not bar.disable:
                bar.set_postfix(facts, refresh=False)
                bar.update(done - bar.n)
            elif (now := time.monotonic()) - said > _SECONDS_BETWEEN_LINES:
                said, more = now, "".join(f", {name} {value}" for name, value in facts.items())
                say(f"{label}: {done} of {total} done after {tqdm.format_interval(now - started)}{more}")

        yield show


def one_line(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        message = f"{error.filename}: {error.strerror}"
    else:
        message = str(error) or type(error).__name__
    return " ".join(message.splitlines())


def say(line: str) -> None:
    """Prints on stderr, above any progress bar. A path need not be text that the terminal can show."""
    tqdm.write(f"jaxvae: {line}".encode(errors="backslashreplace").decode(), file=sys.stderr)


def note(line: str) -> None:
    say(f"note: {line}")


def say_skipped(reason: str) -> None:
    say(f"skipped: {' '.join(reason.splitlines())}")


def describe_mesh(mesh: jax.sharding.Mesh | None) -> dict[str, int]:
    return {} if mesh is None else {name: count for name, count in mesh.shape.items() if count > 1}


def report(facts: Mapping[str, object], lines: list[str], *, as_json: bool) -> None:
    if as_json:  # JSON has no infinity, which is the PSNR of a perfect copy.
        print(json.dumps({name: None if value == math.inf else value for name, value in facts.items()}))
    else:  # A path need not be text that the terminal can show.
        print("\n".join(lines).encode(errors="backslashreplace").decode())
