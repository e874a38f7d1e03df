"""Schedules a model that takes time in clips of one length, such as MiniMax-H3. Its clips are tiles along time."""

import dataclasses
import math
from collections.abc import Sequence

from jaxvae.parallel.mesh import BATCH, TIME, Layout
from jaxvae.runtime.call import Call
from jaxvae.runtime.frames import FixedClips
from jaxvae.runtime.schedule import Chunk, Schedule
from jaxvae.runtime.scheduler import CHUNKS, Scheduler
from jaxvae.runtime.tiles import Grid, Tiles
from jaxvae.runtime.tiling import Steps, Tiling, tile_layout


def scheduler_for(call: Call) -> Scheduler:
    """Returns the kind of scheduler that the call's model needs."""
    in_clips = isinstance(call.spec.frames, FixedClips) and not call.streaming.refusal
    return ClipScheduler(call) if in_clips else Scheduler(call)


class ClipScheduler(Scheduler):
    """Schedules a network that keeps no state. A stream waits for whole clips, in chunks of any length."""

    @property
    def clips(self) -> FixedClips:
        assert isinstance(self.call.spec.frames, FixedClips)
        return self.call.spec.frames

    @property
    def step_frames(self) -> int:
        return self._stride * self.call.place.layout.counts[TIME]

    @property
    def looks_ahead(self) -> bool:
        return True

    def ready(self, frames: int, *, starts: bool, ends: bool) -> Chunk | None:
        clips = self.clips
        if self.call.direction == "encode":
            if ends and (missing := (clips.extra - frames) % clips.multiple) and not (starts and frames == 1):
                raise ValueError(
                    f"This stream cannot end here: in all, the model takes {clips.multiple}k+{clips.extra} frames. "
                    f"Repeat the last frame {missing} more times."
                )
            ready = frames if ends else frames - frames % clips.multiple
            return Chunk(ready, ready, starts, ends) if ready else None
        beyond = (frames - clips.overlap) / clips.latents
        count = max(math.ceil(beyond), int(starts)) if ends else max(math.floor(beyond), 0)
        ready, spent = count and count * clips.latents + clips.overlap, frames if ends else count * clips.latents
        return Chunk(ready, spent, starts, ends) if ready or (ends and spent) else None

    def check_stream(self, frames: int, *, starts: bool) -> None:
        """Accepts chunks of any length, and the model's own tiles."""

    def work(self, chunk: Chunk, *, on_host: bool) -> Steps | Tiling:
        call, clips, decodes = self.call, self.clips, self.call.direction == "decode"
        ratios, given, result = self._sizes(chunk)
        latents, more = (given[0], clips.overlap) if decodes else (result[0], 0)
        starts = range(0, latents - more, clips.latents)
        spans = [(start, min(start + clips.latents + more, latents)) for start in starts]
        in_time = spans, [(clips.frames_of(start), clips.frames_of(stop)) for start, stop in spans]
        tiles = self._adapted(call.tiles or Tiles(max(given[1:]) * ratios[1]))
        # The frames that fade into the next call's first clip wait in the state.
        carried = clips.extra if decodes and not chunk.starts else 0
        due = clips.frames_of(chunk.spent) if decodes and not (chunk.ends and chunk.spent == chunk.frames) else None
        grid = Grid.of(tiles, call.direction, ratios, given, result, clips=in_time, carried=carried)
        assert grid is not None
        if math.prod(map(len, grid.inputs)) == 1 and not carried and due is None:
            return self._steps(Chunk(chunk.frames, chunk.frames), on_host)
        return dataclasses.replace(self._tiling(grid, on_host), due=due, carries=decodes and not chunk.ends)

    def schedule(self, frames: int, *, starts: bool, ends: bool, on_host: bool) -> Schedule:
        return Schedule(frames)

    def chunks_to_try(self, frames: int) -> Sequence[int | None]:
        return [chunk for chunk in CHUNKS if chunk <= (self.call.streaming.chunk or 1)]

    @property
    def _stride(self) -> int:
        """The input frames from one clip to the next."""
        return self.clips.multiple if self.call.direction == "encode" else self.clips.latents

    def _head(self, frames: int) -> int:
        first = self._stride + (self.clips.extra if self.call.direction == "encode" else self.clips.overlap)
        return frames if frames <= first + 1 else first

    def _round(self, grid: Grid) -> tuple[Layout, int]:
        """These tiles are part of the model, and no way to save memory, so devices share one or take several."""
        batch, most = self.call.picture[0], max((len(group.tiles) for group in grid.groups()), default=1)
        layout = tile_layout(self.call.place, batch, most * batch)
        devices = layout.counts[BATCH]
        copies = devices // math.gcd(devices, batch)
        room = (self.call.chunk or self.call.streaming.chunk or 1) * devices // (copies * batch)
        rounds = math.ceil(len(grid.inputs[1]) * len(grid.inputs[2]) / copies)  # For one clip, to serve every length.
        return layout, copies * max((n for n in range(1, min(room, rounds) + 1) if rounds % n == 0), default=1)
