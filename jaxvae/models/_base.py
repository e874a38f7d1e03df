"""What every autoencoder offers."""

from collections.abc import Callable, Sequence
from typing import Any, Unpack

import jax
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Shaped

from jaxvae.models import _own, calls
from jaxvae.models._hooks import Hooks
from jaxvae.models._posterior import Posterior
from jaxvae.models._steppers import KEPT_STEPS
from jaxvae.models._stream import StreamState
from jaxvae.models._tiles import Tiles
from jaxvae.models.config import Config
from jaxvae.models.options import Direction, Options, float_dtype, precision_name, spelled_out
from jaxvae.parallel.mesh import holdable, name_of


class VAE(Hooks):
    """An autoencoder. Get one from `jaxvae.load`, `jaxvae.from_torch` or `jaxvae.models.build`, or make your own.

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

    def __init__(
        self,
        encoder: Callable[..., jax.Array] | None,
        decoder: Callable[..., jax.Array] | None,
        *,
        latent_channels: int,
        pixel_channels: int = 3,
        is_video: bool = True,
        shift: float | Sequence[float] = 0.0,
        scale: float | Sequence[float] = 1.0,
        dtype: DTypeLike = "float32",
        precision: str | jax.lax.Precision | None = None,
    ) -> None:
        """A model of your own networks. They are traced, not run, to find their ratios and whether they stream.

        Args:
            encoder, decoder: Modules with an ordinary `__call__` on channels-last arrays. One of them may be None. The
                encoder gives the means and then the log-variances, or just the latents if there is no distribution.
            latent_channels, pixel_channels: Of the decoder's input and of the encoder's.
            is_video: False for networks that take images.
            shift, scale: `normalize(z)` is `(z - shift) * scale`. Each is a number, or one for each channel.
            dtype: Of what the networks are given, and of the results. Their weights stay as they are.
            precision: "highest" makes float32 true float32 on accelerators.
        """
        _own.check_arguments(encoder, decoder, latent_channels=latent_channels, pixel_channels=pixel_channels)
        self.encoder, self.decoder = (None if half is None else holdable(half) for half in (encoder, decoder))
        self.family, self.config = "custom", Config({"encoder": name_of(encoder), "decoder": name_of(decoder)})
        self.dtype, self.precision = float_dtype("dtype", dtype), precision_name(precision)
        self.latent_channels, self.pixel_channels = int(latent_channels), int(pixel_channels)
        self.is_video, self.is_framewise = bool(is_video), not is_video
        self._scaling = tuple(_own.per_channel(*pair, latent_channels) for pair in (("shift", shift), ("scale", scale)))
        found = _own.examine(self.encoder, self.decoder, latent_channels, pixel_channels, self.dtype, self.is_video)
        self.time_ratio, self.space_ratio, self._lone_first_frame = found.ratios
        self._decoded_channels, self._found = found.decoded_channels, found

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
        """Encodes a clip's next frames: a valid clip where `state` is None, then multiples of `time_ratio`."""
        shape = self._checked_step("encode", np.shape(x), state, last)
        is_start = state is None and not self._pace("encode").clips  # Clips wait for their frames, in any chunks.
        self.latent_shape(shape if is_start else (shape[0], self._padded_frames(1), *shape[2:]))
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
        if len({(shape[0], *shape[-3:]) for shape in inputs}) > KEPT_STEPS // 2:
            raise ValueError(
                f"{len(inputs)} shapes were given, but only the programs of {KEPT_STEPS // 2} picture sizes are "
                "kept. Pad to fewer sizes, or wrap the call in a jax.jit of your own, which keeps its programs."
            )
        more: dict[str, Any] = {"stream": stream, "options": options, "tiles": tiles, "as_uint8": as_uint8}
        calls.wait_for([rehearsal for shape in inputs for rehearsal in calls.rehearse(self, direction, shape, **more)])

    def normalize(self, z: Float[Array | np.ndarray, "*positions channels"]) -> Float[Array, "*positions channels"]:
        """Raw latents to the diffusion model's latent space."""
        z, shift, scale = self._with_statistics(z)
        return ((z - shift) * scale).astype(z.dtype)

    def denormalize(self, z: Float[Array | np.ndarray, "*positions channels"]) -> Float[Array, "*positions channels"]:
        """The diffusion model's latents to raw ones, for `decode`."""
        z, shift, scale = self._with_statistics(z)
        return (z / scale + shift).astype(z.dtype)
