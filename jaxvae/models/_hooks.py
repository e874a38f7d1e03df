"""How a family says in what it differs, and the checks of a call that follow from that."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxvae.models import _own
from jaxvae.models._sizes import Sizes
from jaxvae.models._tiles import Tiles
from jaxvae.models.config import Config
from jaxvae.models.options import check_direction, float_array
from jaxvae.models.schedule import Pace
from jaxvae.nn import Step
from jaxvae.parallel.mesh import TIME, own


class Hooks(Sizes):
    """The part of a VAE that a family overrides."""

    config: Config
    dtype: np.dtype
    precision: str | None
    encoder: Any
    decoder: Any
    tiles: Tiles | None = None
    """What `tiles=True` means: diffusers' sizes."""
    _found: _own.Findings | None = None
    """For a user's own networks, what tracing them showed. A family's are layers, and it says these things itself."""
    _scaling: tuple[Any, ...] = (None, None)

    def streaming_refusal(self, direction: str) -> str | None:
        """Why this model cannot "encode" or "decode" chunk by chunk exactly, or None if it can."""
        if not self.is_video:
            return "it is an image model, which has no time to stream along"
        pace = self._found and self._found.pace(direction)
        return pace if isinstance(pace, str) else None

    # What a family may define, beside the attributes of `Sizes`, its two networks and its `tiles`.

    _clamps = False
    """Whether decoded pixels are clamped to [-1, 1]."""
    _clamps_tiles = True
    """Whether that holds for blended tiles too."""
    _always_tiled = False
    """Whether `tiles` are part of the model, and apply unless a call says `tiles=False`."""
    _scaling_hint = "Load it with family=, or with the values in config=."

    def _statistics(self) -> tuple[Any, Any]:
        """(shift, scale), each a number or one per channel, such that normalised = (z - shift) * scale.

        None stands for a value that the checkpoint did not give.
        """
        return self._scaling[0], self._scaling[1]

    def _pace(self, direction: str) -> Pace:
        pace = self._found and self._found.pace(direction)
        return pace if isinstance(pace, Pace) else Pace()

    def _condition(self, direction: str, batch: int, timestep: Any) -> Any:
        """The arrays that layers find in `Step.condition`, each with one row for a sample."""
        if timestep is not None:
            raise ValueError(f"timestep={timestep!r} was given, but {self.family} takes none to {direction}; drop it.")

    def _advance(self, direction: str, x: jax.Array, state: Any, step: Step) -> tuple[jax.Array, Any]:
        """An encoder gives the means, then their log-variances: one for each, one for all, or none."""
        network = self.encoder if direction == "encode" else self.decoder
        if self._found is not None:
            return _own.advance(network, x, state, step, is_video=self.is_video)
        return network.advance(x, state, step)

    def _tiles_for(self, direction: str, tiles: Tiles) -> Tiles:
        """The tiles that diffusers really cuts when it is set to `tiles`."""
        return tiles

    # Checks.

    @property
    def _tiles_offer(self) -> str:
        return "tiles=True" if self.tiles else "tiles=jaxvae.models.Tiles(256)"

    def _chosen_tiles(self, tiles: Any) -> Tiles | None:
        if tiles is False or (tiles is None and not self._always_tiled):
            return None
        chosen = self.tiles if tiles is None or tiles is True else tiles
        if not isinstance(chosen, Tiles):
            problem = f"{self.family} has no tiles of its own" if chosen is None else f"tiles={tiles!r} is not valid"
            raise ValueError(f"{problem}. Give their size in pixels, like tiles=jaxvae.models.Tiles(256).")
        is_regular = self.is_video and self._lone_first_frame and self._frame_multiple == self.time_ratio
        if chosen.frames is not None and not is_regular:
            raise ValueError(f"{self.family} cannot be cut into tiles along time. Leave frames out of {chosen}.")
        return chosen

    def _input_shape(self, direction: Any, pixels: Sequence[int], *, stream: bool, tiles: Any) -> tuple[int, ...]:
        """Of the clip that a rehearsal is for."""
        check_direction(direction)
        self._check_has(direction)
        if stream:
            self._check_streams(direction, tiles)
        latents = self.latent_shape(pixels)
        return tuple(pixels) if direction == "encode" else latents

    def _checked_step(self, direction: str, shape: Sequence[int], state: Any, last: bool) -> tuple[int, ...]:
        """Only the chunk that ends a stream may be empty."""
        self._check_has(direction)
        self._check_streams(direction)
        channels, what, multiple = self.pixel_channels, "pixels", self._frame_multiple
        if direction == "decode":
            channels, what, multiple = self.latent_channels, "latents", multiple // self.time_ratio
        shape = self._checked(shape, channels, what, fewest_frames=0 if last and state is not None else 1)
        if state is not None and shape[TIME] % multiple and not self._pace(direction).clips:
            raise ValueError(
                f"A chunk of {shape[TIME]} frames is not valid: after the first chunk, {self.family} takes multiples "
                f"of {multiple}. Hold the rest back, and at the clip's end repeat its last frame."
            )
        return shape

    def _check_has(self, direction: str) -> None:
        if (self.encoder if direction == "encode" else self.decoder) is None:
            raise ValueError(
                f"This {self.family} has no {direction}r, so it cannot {direction}. Use a model that has one."
            )

    def _check_streams(self, direction: str, tiles: Any = None) -> None:
        reason = self.streaming_refusal(direction)
        if reason is None and self._chosen_tiles(tiles) and not self._pace(direction).clips:
            reason = "tiles are cut from a whole clip"
        if reason:
            raise ValueError(
                f"{self.family} cannot {direction} a stream: {reason}. Call {direction} on the whole input; if that "
                f"does not fit on one device, split it over a mesh or pass {self._tiles_offer}."
            )

    def _with_statistics(self, z: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
        self._checked(np.shape(z), self.latent_channels, "latents", fewest_frames=0)
        statistics = self._statistics()
        if any(s is None for s in statistics):
            raise ValueError(f"The checkpoint does not say how its latents are scaled. {self._scaling_hint}")
        shift, scale = (jnp.asarray(s, jnp.float32).reshape((1,) * (z.ndim - 1) + (-1,)) for s in statistics)
        return jnp.asarray(own(float_array(z))), shift, scale
