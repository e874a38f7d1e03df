"""What every autoencoder offers, and the hooks through which a family says how it differs."""

from collections.abc import Sequence
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

from jaxvae.models import calls
from jaxvae.models._posterior import Posterior
from jaxvae.models._programs import KEPT_NETWORKS
from jaxvae.models._sizes import Sizes
from jaxvae.models._stream import StreamState
from jaxvae.models._tiles import Tiles
from jaxvae.models.config import Config
from jaxvae.models.options import Direction, Options, check_direction, float_array, spelled_out
from jaxvae.models.schedule import Pace
from jaxvae.nn import Layer, Step
from jaxvae.parallel.mesh import TIME, own


class VAE(Sizes):
    """An autoencoder. Get one from `jaxvae.load`, `jaxvae.from_torch` or `jaxvae.models.build`.

    Videos are (batch, time, height, width, channels) and images (batch, height, width, channels), with pixels in
    [-1, 1]. `encode`, `decode` and the steps compile themselves once for a picture size; a model that streams then
    takes any length. They share these keywords, of which the first six change the result by no more than rounding:

    - `mesh`: axes named batch, time, height and width split that dimension. By default the mesh set by
      `jax.set_mesh`, or else the one that the weights or the input lie on.
    - `split`: for a mesh with other axis names, like `{"height": "tp"}`.
    - `chunk`: latent frames per step and device along time. More is faster and takes more memory. By default the back
      end takes up to 4; `chunk=1` needs the least.
    - `implementation`: the convolution's back end, such as "xla"; by default the fastest that applies.
    - `precision`: "highest" makes float32 true float32 on accelerators.
    - `remat`: recompute activations in the backward pass, which bounds its memory.
    - `timestep`: for a decoder that is conditioned on one; a number, or one for each sample.
    - `max_frames`: on a stream's first call, the most frames that it will be fed in all. A model that attends to all
      earlier frames needs it, to size its memory of them; other models ignore it.
    """

    config: Config
    dtype: np.dtype
    precision: str | None
    encoder: Layer | None
    decoder: Layer | None
    tiles: Tiles | None = None
    """What `tiles=True` means: diffusers' sizes."""

    @spelled_out
    def encode(
        self,
        x: Float[Array | np.ndarray, "batch *time height width colours"],
        *,
        tiles: Tiles | bool | None = None,
        **options: Unpack[Options],
    ) -> Posterior:
        """Pixels to a distribution over raw latents, as diffusers' `encode(x).latent_dist`.

        `tiles=True`, or `Tiles` of your own, gives diffusers' tiled and blended result in far less memory.
        """
        self._check_has("encode")
        self.latent_shape(np.shape(x))
        return calls.run(self, "encode", x, None, last=True, options=options, tiles=tiles)[0]

    @spelled_out
    def decode(
        self,
        z: Float[Array | np.ndarray, "batch *latent_time rows columns channels"],
        *,
        tiles: Tiles | bool | None = None,
        as_uint8: bool = False,
        **options: Unpack[Options],
    ) -> Shaped[Array, "batch *time height width colours"]:
        """Raw latents to pixels. `tiles` is as for `encode`; `as_uint8` gives levels from 0 to 255."""
        self._check_has("decode")
        self.pixel_shape(np.shape(z))
        return calls.run(self, "decode", z, None, last=True, options=options, tiles=tiles, as_uint8=as_uint8)[0]

    @spelled_out
    def encode_step(
        self,
        x: Float[Array | np.ndarray, "batch time height width colours"],
        state: StreamState | None = None,
        *,
        last: bool = False,
        **options: Unpack[Options],
    ) -> tuple[Posterior, StreamState]:
        """Encodes a clip's next frames: 1 + k * `time_ratio` at the start, where `state` is None, then multiples."""
        shape = self._checked_step("encode", np.shape(x), state, last)
        self.latent_shape(shape if state is None else (shape[0], self._padded_frames(1), *shape[2:]))
        return calls.run(self, "encode", x, state, last=last, options=options)

    @spelled_out
    def decode_step(
        self,
        z: Float[Array | np.ndarray, "batch latent_time rows columns channels"],
        state: StreamState | None = None,
        *,
        last: bool = False,
        as_uint8: bool = False,
        **options: Unpack[Options],
    ) -> tuple[Shaped[Array, "batch time height width colours"], StreamState]:
        """Decodes a clip's next latent frames; `state=None` starts a clip. `last` flushes a model that looks ahead."""
        self._checked_step("decode", np.shape(z), state, last)
        return calls.run(self, "decode", z, state, last=last, options=options, as_uint8=as_uint8)

    @spelled_out
    def compile(
        self,
        shapes: Sequence[Sequence[int]],
        *,
        direction: Direction = "decode",
        stream: bool = False,
        tiles: Tiles | bool | None = None,
        as_uint8: bool = False,
        **options: Unpack[Options],
    ) -> None:
        """Compiles ahead of time, side by side, what calls with these options will need. Nothing runs.

        Args:
            shapes: Of the pixels, in either direction. One length stands for all, in a model that streams.
            stream: For `encode_step` or `decode_step`, called with a clip's start and then with one chunk at a time.
        """
        if not isinstance(shapes, Sequence) or not all(isinstance(shape, Sequence) for shape in shapes):
            raise ValueError(f"shapes={shapes!r} must be a list of shapes of pixels, like [(1, 81, 480, 832, 3)].")
        inputs = [self._input_shape(direction, shape, stream=stream, tiles=tiles) for shape in shapes]
        if len({(shape[0], *shape[-3:]) for shape in inputs}) > KEPT_NETWORKS // 2:
            raise ValueError(
                f"{len(inputs)} shapes were given, but only the programs of {KEPT_NETWORKS // 2} picture sizes are "
                "kept. Pad to fewer sizes, or wrap the call in a jax.jit of your own, which keeps its programs."
            )
        more = {"stream": stream, "options": options, "tiles": tiles, "as_uint8": as_uint8}
        calls.wait_for([rehearsal for shape in inputs for rehearsal in calls.rehearse(self, direction, shape, **more)])

    def normalize(self, z: Float[Array | np.ndarray, "*positions channels"]) -> Float[Array, "*positions channels"]:
        """Raw latents to the diffusion model's latent space."""
        z, shift, scale = self._with_statistics(z)
        return ((z - shift) * scale).astype(z.dtype)

    def denormalize(self, z: Float[Array | np.ndarray, "*positions channels"]) -> Float[Array, "*positions channels"]:
        """The diffusion model's latents to raw ones, for `decode`."""
        z, shift, scale = self._with_statistics(z)
        return (z / scale + shift).astype(z.dtype)

    def streaming_refusal(self, direction: str) -> str | None:
        """Why this model cannot "encode" or "decode" chunk by chunk exactly, or None if it can."""
        return None if self.is_video else "it is an image model, which has no time to stream along"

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
        raise NotImplementedError

    def _pace(self, direction: str) -> Pace:
        return Pace()

    def _condition(self, direction: str, batch: int, timestep: Any) -> Any:
        """The arrays that layers find in `Step.condition`, each with one row for a sample."""
        if timestep is not None:
            raise ValueError(f"timestep={timestep!r} was given, but {self.family} takes none to {direction}; drop it.")

    def _advance(self, direction: str, x: jax.Array, state: Any, step: Step) -> tuple[jax.Array, Any]:
        """An encoder gives the means, then their log-variances: one for each, one for all, or none."""
        network = self.encoder if direction == "encode" else self.decoder
        assert network is not None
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
        if chosen.frames is not None and not (self.is_video and self._frame_multiple == self.time_ratio):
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
        if state is not None and shape[TIME] % multiple:
            raise ValueError(
                f"A chunk of {shape[TIME]} frames is not valid: after the first chunk, {self.family} takes multiples "
                f"of {multiple}. Hold the rest back, and at the clip's end repeat its last frame."
            )
        return shape

    def _check_has(self, direction: str) -> None:
        if (self.encoder if direction == "encode" else self.decoder) is None:
            raise ValueError(f"This {self.family} has no {direction}r, so it cannot {direction}. Load one that has.")

    def _check_streams(self, direction: str, tiles: Any = None) -> None:
        reason = self.streaming_refusal(direction)
        if reason is None and self._chosen_tiles(tiles):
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
