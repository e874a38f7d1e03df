"""Checks a call's options, and holds all that its programs depend on apart from its arrays and its length."""

import dataclasses

from jaxtyping import PyTree

from jaxvae.parallel.mesh import BATCH, Layout, Placement
from jaxvae.runtime.options import Direction, Options, check_chunk, precision_name
from jaxvae.runtime.spec import Shape, Spec, Streaming
from jaxvae.runtime.tiles import Tiles


@dataclasses.dataclass(frozen=True)
class Call:
    """One direction of a model, at one picture size, on one mesh or device, with the caller's options."""

    spec: Spec
    direction: Direction
    picture: Shape
    """The batch, height, width and channels of the input."""
    place: Placement
    chunk: int | None = None
    implementation: str | None = None
    precision: str | None = None
    remat: bool = False
    tiles: Tiles | None = None
    as_uint8: bool = False

    @classmethod
    def of(
        cls,
        spec: Spec,
        direction: Direction,
        shape: Shape,
        options: Options,
        *,
        arrays: PyTree = (),
        inputs: PyTree | Layout = (),
        tiles: Tiles | bool | None = None,
        as_uint8: bool = False,
    ) -> "Call":
        """Checks the options for an input of `shape`. `arrays` and `inputs` are as for `Placement.find`."""
        chunk = options.get("chunk")
        check_chunk(chunk)
        return cls(
            spec,
            direction,
            (shape[0], *shape[-3:]),
            Placement.find(options.get("mesh"), options.get("split"), arrays, inputs),
            chunk and int(chunk),
            options.get("implementation"),
            precision_name(options.get("precision")) or spec.precision,
            bool(options.get("remat")),
            spec.chosen_tiles(tiles),
            bool(as_uint8),
        )

    @property
    def streaming(self) -> Streaming:
        return self.spec.streaming(self.direction)

    def shape(self, frames: int) -> Shape:
        """Returns the shape of an input of so many frames. An image model's has no axis for them."""
        return (self.picture[0], frames, *self.picture[1:]) if self.spec.is_video else self.picture

    def memory_advice(self, *, as_flags: bool = False) -> str:
        """Returns the ways in which this call could take less memory, as Python's keywords or as a command's flags."""

        def way(keyword: str, flag: str) -> str:
            return flag if as_flags else keyword

        is_accelerated, is_whole = self.place.target.platform != "cpu", bool(self.streaming.refusal or self.tiles)
        ways = {
            way("chunk=1", "--chunk 1"): not (self.streaming.refusal or self.streaming.fixed) and self.chunk != 1,
            way("dtype='bfloat16'", "--dtype bfloat16"): is_accelerated and self.spec.dtype == "float32",
            f"{way('a mesh', 'a --mesh')} that splits height or width": is_accelerated and not self.tiles,
            f"blended tiles ({way(tiles_option(self.spec), '--tiles')}), which change the result": not self.tiles
            and bool(self.spec.tiles or not as_flags),
            "smaller tiles": bool(self.tiles) and not as_flags,
            way("a smaller batch", "a smaller --batch"): self.picture[0] > self.place.layout.counts[BATCH],
            "a shorter clip": self.spec.is_video and not self.spec.is_framewise and is_whole,
            "a smaller picture": True,
        }
        advice = ", or ".join(text for text, applies in ways.items() if applies)
        return f"To take less memory, try {advice}. {way('jaxvae.plan', '`jaxvae plan`')} gives the memory of each."


def tiles_option(spec: Spec) -> str:
    """Returns the keyword that would tile this model, for messages."""
    return "tiles=True" if spec.tiles else "tiles=jaxvae.models.Tiles(256)"
