"""Decides how an input is cut into steps or tiles. Calls, streams, plans and commands all ask here."""

import bisect
import dataclasses
import math
from collections.abc import Sequence

from jaxvae.kernels.conv import back_end_for
from jaxvae.parallel.mesh import BATCH, TIME, Layout
from jaxvae.runtime.call import Call
from jaxvae.runtime.frames import FrameRatio
from jaxvae.runtime.schedule import Chunk, Schedule, StepGroup
from jaxvae.runtime.step import Epilogue, StepFunction
from jaxvae.runtime.tiles import Grid, Tiles
from jaxvae.runtime.tiling import Steps, Tiling, tile_layout

CHUNKS = (1, 2, 4, 8, 16)
"""The chunks that a memory budget chooses from. Each costs a compilation, and 16 already keep a device busy."""

_MOST_PADDED = 4
"""The largest chunk that a shorter clip is padded up to. A larger one is a way to say "all at once"."""
_SINGLE_PICTURE_PIXELS = 2**20
"""A lone frame of more pixels than this is taken for a picture, and spared the memory of a stream's state."""
_SLOTS = 32
"""A memory of past latent frames is made in multiples of this, so that clips of many lengths share its programs."""


@dataclasses.dataclass(frozen=True)
class Scheduler:
    """Schedules a network that carries a state from one step to the next, or that takes its input whole."""

    call: Call

    @property
    def step_frames(self) -> int:
        """The input frames of a steady step, over all the devices along time."""
        streaming = self.call.streaming
        if streaming.fixed:
            return self.input_ratio * (streaming.chunk or 1)
        return self._least * (self.call.chunk or streaming.chunk or self._back_ends_chunk())

    @property
    def looks_ahead(self) -> bool:
        """Whether results lag behind the input, so that a stream needs a last call and takes no padding."""
        return self.call.streaming.looks_ahead

    @property
    def input_ratio(self) -> int:
        """The input frames for each latent frame."""
        return self.call.spec.time_ratio if self.call.direction == "encode" else 1

    @property
    def epilogue(self) -> Epilogue:
        return Epilogue(self.call.spec.latent_channels if self.call.direction == "encode" else None, self.call.as_uint8)

    def ready(self, frames: int, *, starts: bool, ends: bool) -> Chunk | None:
        """Returns what to run when a stream holds `frames` input frames, or None if they must all wait."""
        if (starts and not ends and frames < self.call.streaming.first) or not (frames or self.looks_ahead):
            return None
        return Chunk(frames, frames, starts, ends)

    def check_stream(self, frames: int, *, starts: bool) -> None:
        """Raises a `ValueError` if a stream cannot take a chunk of so many frames."""
        spec = self.call.spec
        if self.call.tiles:
            raise ValueError(f"{spec.family} cannot {self.call.direction} a stream: tiles are cut from a whole clip.")
        multiple = (spec.frames or FrameRatio()).multiple * self.input_ratio // spec.time_ratio
        if starts and self.call.direction == "encode":
            spec.latent_shape(self.call.shape(frames))
        elif not starts and frames % multiple:
            raise ValueError(
                f"A chunk of {frames} frames is not valid: after the first chunk, {spec.family} takes multiples "
                f"of {multiple}. Hold the rest back, and at the clip's end repeat its last frame."
            )

    def work(self, chunk: Chunk, *, on_host: bool) -> Steps | Tiling:
        """Returns the steps or the tiles that compute `chunk`."""
        call = self.call
        grid = call.tiles and Grid.of(self._adapted(call.tiles), call.direction, *self._sizes(chunk))
        return self._tiling(grid, on_host) if grid else self._steps(chunk, on_host)

    def schedule(self, frames: int, *, starts: bool, ends: bool, on_host: bool) -> Schedule:
        """Cuts `frames` that may start a clip and may end it.

        One program for all of a call's steps is made for its length in any case. Steps that are driven `on_host` are
        cut so that they serve other lengths too.
        """
        streaming = self.call.streaming
        if streaming.refusal:
            return Schedule(frames)
        size, head = self.step_frames, self._head(frames) if starts else 0
        rest = frames - head
        if on_host and starts and ends and not streaming.looks_ahead:
            if not rest:
                return Schedule(head, closes=head < streaming.first or self._is_picture())
            if rest >= size or size <= _MOST_PADDED * self._least:
                return Schedule(head, math.ceil(rest / size), size, closes=False, padding=-rest % size)
        if not (self.call.chunk or streaming.chunk):  # A remainder would be one more set of kernels to compile.
            size = self._least * math.gcd(size // self._least, rest // self._least)
        chunks, tail = divmod(rest, size)
        closes = ends and (streaming.looks_ahead or not on_host)
        if ends and streaming.looks_ahead and not tail and (chunks or not head):
            return Schedule(head, max(chunks - 1, 0), size, size if chunks else 0)
        return Schedule(head, chunks, size, tail or None, closes)

    def stream_calls(self, frames: int) -> list[StepGroup]:
        """Returns the calls in which to stream a clip of `frames`, so that every length takes the same programs."""
        head, size = self._head(frames), self.step_frames
        if head == frames:
            return [StepGroup(frames, first=True, last=True)]
        if self.looks_ahead:
            chunks = (frames - head - 1) // size
            return Schedule(head, chunks, size, frames - head - chunks * size).groups
        return Schedule(head, math.ceil((frames - head) / size), size, padding=(head - frames) % size).groups

    def max_frames(self, frames: int) -> int | None:
        """Returns a `max_frames` that holds a clip of `frames` and its padding, and that other lengths share."""
        if not self.call.streaming.remembers_all:
            return None
        padded = sum(group.frames * group.times for group in self.stream_calls(frames))
        return padded + -padded % (_SLOTS * self.input_ratio)

    def chunks_to_try(self, frames: int) -> Sequence[int | None]:
        """Returns the chunks that a clip of `frames` is long enough to fill, or None alone if there is no choice."""
        if self.call.streaming.refusal or self.call.streaming.fixed:
            return [None]
        return CHUNKS[: max(bisect.bisect(CHUNKS, (frames - 1) // self._least), 1)]

    def _steps(self, chunk: Chunk, on_host: bool) -> Steps:
        call, room = self.call, chunk.max_frames
        if chunk.starts and chunk.ends and call.streaming.remembers_all:
            room = self.max_frames(chunk.frames) if on_host else chunk.frames
        clamps = call.direction == "decode" and call.spec.clamps
        slots = room and math.ceil(room / self.input_ratio)
        step = StepFunction(call.spec, call.direction, call.implementation, call.precision, call.remat, clamps, slots)
        return Steps(step, self.schedule(chunk.frames, starts=chunk.starts, ends=chunk.ends, on_host=on_host))

    def _tiling(self, grid: Grid, on_host: bool) -> Tiling:
        call, (layout, copies) = self.call, self._round(grid)
        parts = []
        for frames, *sides in (group.size for group in grid.groups()):
            picture, place = (copies * call.picture[0], *sides, call.picture[-1]), call.place.split_by(layout)
            tiles = type(self)(dataclasses.replace(call, picture=picture, place=place))
            step, schedule = tiles._steps(Chunk(frames, frames), on_host)
            parts.append(Steps(dataclasses.replace(step, clamps=False, copies=copies), schedule))
        clamps = call.direction == "decode" and call.spec.clamps and call.spec.clamps_tiles
        return Tiling(grid, layout, tuple(parts), clamps, call.spec.dtype)

    def _round(self, grid: Grid) -> tuple[Layout, int]:
        """Returns how a round of tiles lies on the mesh, and how many tiles of each sample it has."""
        layout = tile_layout(self.call.place, self.call.picture[0])
        return layout, layout.counts[BATCH] // math.gcd(layout.counts[BATCH], self.call.picture[0])

    def _adapted(self, tiles: Tiles) -> Tiles:
        spec = self.call.spec
        return spec.adapt_tiles(spec.config, self.call.direction, tiles) if spec.adapt_tiles else tiles

    def _sizes(self, chunk: Chunk) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]:
        """Returns the model's ratios, the input's size and the result's, each along time, height and width."""
        spec, shape = self.call.spec, self.call.shape(chunk.frames)
        given, result = ((1, *each[1:-1])[-3:] for each in (shape, spec.result_shape(self.call.direction, shape)))
        return (spec.time_ratio, spec.space_ratio, spec.space_ratio), given, result

    @property
    def _least(self) -> int:
        """The input frames that give each device along time one latent frame."""
        return self.input_ratio * self.call.place.layout.counts[TIME]

    def _head(self, frames: int) -> int:
        streaming = self.call.streaming
        if streaming.looks_ahead and frames <= streaming.first + (streaming.chunk or 1):
            return frames
        return min(frames, streaming.first + (frames % streaming.first if streaming.fixed else 0))

    def _frame_pixels(self) -> int:
        """Returns the pixels in one frame of every sample, on one device."""
        batch, _, height, width = self.call.place.layout.block(self.call.shape(1))
        return batch * height * width * (self.call.spec.space_ratio**2 if self.call.direction == "decode" else 1)

    def _is_picture(self) -> bool:
        return self.call.spec.is_framewise or self._frame_pixels() > _SINGLE_PICTURE_PIXELS

    def _back_ends_chunk(self) -> int:
        call = self.call
        back_end = back_end_for(call.place.target, call.spec.dtype, call.implementation)
        return 1 if call.remat else back_end.chunk(call.spec.time_ratio * self._frame_pixels(), call.spec.dtype)
