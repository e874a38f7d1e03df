"""A call once its options are checked: what it runs, and in which of two ways.

Under a caller's `jit`, `grad` or `vmap` it is one program, with loops. Otherwise the host drives its steps.
"""

import dataclasses
import functools
import math
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxvae.kernels.conv import back_end_for
from jaxvae.models._chunks import run_chunks
from jaxvae.models._network import Finish, Fixed, Network
from jaxvae.models._programs import Site, uncollected
from jaxvae.models._route import Route, Source
from jaxvae.models._tiled import TiledRoute, Tiling, dealt, run_tiles
from jaxvae.models._tiles import Grid, Tiles
from jaxvae.models._weights import Weights
from jaxvae.models.options import Direction, Options, check_chunk, precision_name
from jaxvae.models.schedule import Schedule, Scheduler
from jaxvae.parallel.mesh import BATCH, TIME, Layout, Placement

if TYPE_CHECKING:
    from jaxvae.models._base import VAE


@dataclasses.dataclass(frozen=True)
class Steps:
    """The static part of an untiled call."""

    network: Network
    schedule: Schedule


@dataclasses.dataclass(frozen=True)
class Call:
    scheduler: Scheduler
    network: Network
    finish: Finish
    tiles: Tiles | None

    @classmethod
    def of(
        cls, vae: "VAE", direction: Direction, shape: tuple[int, ...], arrays: Any, options: Options, **more: Any
    ) -> "Call":
        """`arrays` imply the mesh if the options give none. `more` may hold `tiles` and `as_uint8`."""
        chunk, implementation, remat = options.get("chunk"), options.get("implementation"), bool(options.get("remat"))
        check_chunk(chunk)
        place = Placement.find(options.get("mesh"), options.get("split"), arrays)
        back_end_for(place.target, vae.dtype, implementation)
        precision = precision_name(options.get("precision")) or vae.precision
        decodes, tiles = direction == "decode", vae._chosen_tiles(more.get("tiles"))
        return cls(
            Scheduler(vae, direction, shape, place, chunk and int(chunk), implementation, remat),
            Network(direction, implementation, precision, remat, clamps=decodes and vae._clamps),
            Finish(None if decodes else vae.latent_channels, bool(more.get("as_uint8"))),
            tiles and vae._tiles_for(direction, tiles),
        )

    @property
    def place(self) -> Placement:
        return self.scheduler.place

    def work(
        self, shape: tuple[int, ...], *, starts: bool, ends: bool, max_frames: int | None, on_host: bool
    ) -> Steps | Tiling:
        """For an input of `shape`, which may start a clip and may end it."""
        vae, direction = self.scheduler.vae, self.scheduler.direction
        tiles, clips = self.tiles, self.scheduler.pace.clips
        if clips and not tiles:  # One tile holds the picture, and time is cut all the same.
            tiles = Tiles(max(shape[-3:-1]) * vae.space_ratio)
        grid = Grid.of(tiles, vae, direction, shape, clips) if tiles else None
        if grid is None:
            return self._steps(self.scheduler, shape, starts, ends, max_frames, on_host)
        layout, copies = self._round(grid, shape[0])
        place, steps = dataclasses.replace(self.place, layout=layout), []
        for group in grid.groups():
            tile = (copies * shape[0], *group.size[5 - len(shape) :], shape[-1])
            scheduler = dataclasses.replace(self.scheduler, shape=tile, place=place)
            steps.append(self._steps(scheduler, tile, True, True, None, on_host))
        slots = max(step.network.slots or 0 for step in steps) or None
        network = dataclasses.replace(self.network, clamps=False, slots=slots, copies=copies)
        clamps = self.network.clamps and vae._clamps_tiles
        return Tiling(grid, layout, network, tuple(step.schedule for step in steps), clamps, vae.dtype)

    def route(
        self, site: Site, work: Steps | Tiling, weights: Weights, source: Source, state: Any
    ) -> Route | TiledRoute:
        """The programs with which the host drives `work`. They have started to compile."""
        dtype = self.scheduler.vae.dtype
        route: Route | TiledRoute
        with uncollected():
            if isinstance(work, Tiling):
                route = TiledRoute(site, work, self.finish, weights, source)
            else:
                route = Route(site, work.network, work.schedule, self.finish, weights, source, dtype, state)
            for program in reversed(list(route.programs())):  # The steady step has the kernels that compile longest.
                program.start()
        return route

    def traced(self, work: Steps | Tiling, fixed: Fixed, x: jax.Array | np.ndarray, state: Any) -> tuple[Any, Any]:
        place = self.place
        if isinstance(work, Tiling):
            layout = Layout()
        else:
            layout = place.layout.without(TIME) if work.schedule.steps > 1 else place.layout
        arrays = place.replicate(fixed), place.put(x, layout), place.put(state)
        with place.current():
            return _one_program(place, work, self.finish, *arrays)

    def _round(self, grid: Grid, batch: int) -> tuple[Layout, int]:
        """How a round lies on the mesh, and how many tiles of each sample it has.

        Where tiles are part of the model, and so no way to save memory, devices share one or take several.
        """
        pace, most = self.scheduler.pace, max(len(group.tiles) for group in grid.groups())
        layout = dealt(self.place, most * batch) if pace.clips else dealt(self.place)
        devices = layout.counts[BATCH]
        copies = devices // math.gcd(devices, batch)
        if not pace.clips:
            return layout, copies
        room = (self.scheduler.chunk or pace.tiles_at_once) * devices // (copies * batch)
        rounds = math.ceil(len(grid.inputs[1]) * len(grid.inputs[2]) / copies)  # Of one clip, to serve every length.
        return layout, copies * max((n for n in range(1, min(room, rounds) + 1) if rounds % n == 0), default=1)

    def _steps(
        self, scheduler: Scheduler, shape: tuple[int, ...], starts: bool, ends: bool, room: int | None, on_host: bool
    ) -> Steps:
        frames = shape[TIME] if scheduler.vae.is_video else 1
        schedule = scheduler.schedule(frames, starts=starts, ends=ends, on_host=on_host)
        if starts and ends:
            room = scheduler.room(frames) if on_host and scheduler.pace.remembers_all else frames
        return Steps(dataclasses.replace(self.network, slots=scheduler.slots(room)), schedule)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _one_program(place: Placement, work: Steps | Tiling, finish: Finish, *arrays: Any) -> tuple[Any, Any]:
    def run(fixed: Fixed, x: jax.Array, state: Any) -> tuple[Any, None]:
        if isinstance(work, Tiling):
            return (run_tiles(work, finish, fixed, x), None), None
        y, state = run_chunks(work.network, work.schedule, fixed, x, state)
        return (finish(y), None if work.schedule.closes else state), None

    return place.enter(run, **work.network.choices)(*arrays)[0]
