"""The class of every autoencoder."""

import functools
from collections.abc import Callable, Sequence
from typing import Unpack, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Shaped

from jaxvae.nn.streaming import StreamState
from jaxvae.parallel.mesh import TIME, name_of, partial_as_module
from jaxvae.runtime import dispatch
from jaxvae.runtime.call import Call
from jaxvae.runtime.config import Config
from jaxvae.runtime.frames import FrameRatio
from jaxvae.runtime.options import Direction, Options, float_dtype, is_count, precision_name, spelled_out
from jaxvae.runtime.posterior import Posterior
from jaxvae.runtime.spec import Spec
from jaxvae.runtime.step_programs import KEPT_STEPS
from jaxvae.runtime.tiles import Tiles
from jaxvae.runtime.weights import Structure, flatten
from jaxvae.vae import scaling
from jaxvae.vae.inference import infer_spec

Network = Callable[..., jax.Array]


class VAE(nnx.Module):
    """An autoencoder. Get one from `jaxvae.load`, `jaxvae.from_torch` or `jaxvae.models.build`, or make your own.

    Videos are (batch, time, height, width, channels) and images (batch, height, width, channels), with pixels in
    [-1, 1]. `encode`, `decode` and the steps compile themselves once for a picture size; a model that streams then
    takes any length. They share these `**options`, of which the first six change the result by no more than rounding:

    - `mesh`: Its axes named batch, time, height and width split that dimension. The default is the mesh set by
      `jax.set_mesh`, or else the one that the weights or the input lie on.
    - `split`: The mesh axes for each dimension, where they have other names: `{"height": "tp"}`, or a tuple of names.
      Any other axis keeps the split that the input arrives with.
    - `chunk`: The latent frames of a step, for each device along time. More is faster and takes more memory. The
      default is the family's, or up to 4 with a GPU's kernels; `chunk=1` needs the least memory.
    - `implementation`: The convolution's back end: "mosaic_gpu", "triton", "tpu", "xla" or "reference". One that is
      named runs or raises. The default is the fastest that applies.
    - `precision`: "highest" makes float32 true float32 on accelerators. The default is the model's.
    - `remat`: Whether to recompute activations in the backward pass, which bounds its memory.
    - `timestep`: The conditioning of an LTX decoder: a number, or one for each sample. The default is 0.
    - `max_frames`: On a stream's first call, the most frames that it will be fed in all. A model that attends to all
      earlier frames needs it, to size its memory of them; other models ignore it.

    Attributes:
        encoder (Network | None): The network that encodes, with its parameters, or None if the model has none.
        decoder (Network | None): The network that decodes, with its parameters, or None if the model has none.
    """

    def __init__(
        self,
        encoder: Network | None,
        decoder: Network | None,
        *,
        latent_channels: int | None = None,
        pixel_channels: int = 3,
        is_video: bool = True,
        shift: float | Sequence[float] = 0.0,
        scale: float | Sequence[float] = 1.0,
        dtype: DTypeLike = "float32",
        precision: str | jax.lax.Precision | None = None,
        spec: Spec | None = None,  # This is not public. A family passes it in place of all the other keywords.
    ) -> None:
        """Makes a model of your own networks. They are traced, not run, to find their ratios and whether they stream.

        Args:
            encoder: A module with an ordinary `__call__` on channels-last arrays, or None. It gives the means and then
                the log-variances, or just the latents if there is no distribution.
            decoder: The module that undoes it, or None.
            latent_channels: The channels of the decoder's input. They must be given.
            pixel_channels: The channels of the encoder's input.
            is_video: False for networks that take images.
            shift: `normalize(z)` is `(z - shift) * scale`. Each is a number, or one for each channel.
            scale: See `shift`.
            dtype: The dtype of the arithmetic and the results, in every layer that has no `dtype` of its own. The
                weights stay as they are. In float16, jaxvae's convolutions scale their operands and return float32.
            precision: "highest" makes float32 true float32 on accelerators.
        """
        _check_networks(encoder, decoder)
        self.encoder, self.decoder = (None if half is None else partial_as_module(half) for half in (encoder, decoder))
        if spec is None:
            latents = _channels("latent_channels", latent_channels)
            spec = Spec(
                config=Config({"encoder": name_of(encoder), "decoder": name_of(decoder)}),
                is_inferred=True,
                space_ratio=1,
                frames=FrameRatio() if is_video else None,
                is_framewise=not is_video,
                latent_channels=latents,
                pixel_channels=_channels("pixel_channels", pixel_channels),
                dtype=float_dtype("dtype", dtype),
                precision=precision_name(precision),
                shift=_per_channel("shift", shift, latents),
                scale=_per_channel("scale", scale, latents),
            )
            infer_spec(spec, self)  # Mistakes are reported now, and not at the first call.
        self._declared = spec

    @property
    def spec(self) -> Spec:
        """The description that the runtime works from, for the networks as they are now. It is not public."""
        return _inferred_spec(self._declared, flatten(self).structure) if self._declared.is_inferred else self._declared

    @property
    def family(self) -> str:
        """The name of the model's family, such as `wan2.1`, or `custom` for your own networks."""
        return self._declared.family

    @property
    def config(self) -> Config:
        """diffusers' config, frozen. Its fields can be read as keys or as attributes."""
        return self._declared.config

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the arithmetic's operands and of the results."""
        return self._declared.dtype

    @property
    def precision(self) -> str | None:
        """The precision of matrix products and convolutions, unless a call gives its own."""
        return self._declared.precision

    @property
    def tiles(self) -> Tiles | None:
        """What `tiles=True` means: diffusers' sizes, or None."""
        return self._declared.tiles

    @property
    def is_video(self) -> bool:
        """False for an image model, which takes 4-D arrays."""
        return self._declared.is_video

    @property
    def is_framewise(self) -> bool:
        """Whether the model was made for single pictures: an image model, or Qwen-Image."""
        return self._declared.is_framewise

    @property
    def latent_channels(self) -> int:
        """The size of the latents' last axis."""
        return self._declared.latent_channels

    @property
    def pixel_channels(self) -> int:
        """The size of the pixels' last axis."""
        return self._declared.pixel_channels

    @property
    def time_ratio(self) -> int:
        """The frames for each latent frame."""
        return self.spec.time_ratio

    @property
    def space_ratio(self) -> int:
        """The rows for each latent row, and the columns for each latent column."""
        return self.spec.space_ratio

    @spelled_out
    def encode(
        self,
        x: Float[Array | np.ndarray, "batch *time height width colours"],
        *,
        tiles: Tiles | bool | None = None,
        **options: Unpack[Options],
    ) -> Posterior:
        """Encodes pixels to a distribution over raw latents, as diffusers' `encode(x).latent_dist` does.

        Args:
            x: The pixels, in [-1, 1]. A size that would not come back from a round trip is refused; see `pad`.
            tiles: True, or `Tiles` of your own, gives diffusers' tiled and blended result in far less memory.
            **options: The keywords that `VAE` lists.
        """
        return cast(Posterior, dispatch.run(self.spec, self, "encode", x, options, tiles))

    @spelled_out
    def decode(
        self,
        z: Float[Array | np.ndarray, "batch *latent_time rows columns channels"],
        *,
        tiles: Tiles | bool | None = None,
        as_uint8: bool = False,
        **options: Unpack[Options],
    ) -> Shaped[Array, "batch *time height width colours"]:
        """Decodes raw latents to pixels.

        Args:
            z: The raw latents. A diffusion model's must go through `denormalize` first.
            tiles: True, or `Tiles` of your own, gives diffusers' tiled and blended result in far less memory.
            as_uint8: Whether to return levels from 0 to 255. Outside `jit`, the call then waits for them, and raises a
                `ValueError` if any pixel was not finite. Inside `jit` it cannot.
            **options: The keywords that `VAE` lists.
        """
        return cast(Array, dispatch.run(self.spec, self, "decode", z, options, tiles, as_uint8))

    @spelled_out
    def encode_step(
        self,
        x: Float[Array | np.ndarray, "batch time height width colours"],
        state: StreamState | None = None,
        *,
        last: bool = False,
        **options: Unpack[Options],
    ) -> tuple[Posterior, StreamState]:
        """Encodes a clip's next frames, and returns their posterior with the state for the next step.

        Args:
            x: The pixels. The first chunk must be a valid clip, and later ones multiples of `time_ratio` frames.
            state: What the previous step returned, or None to start a clip.
            last: Whether this chunk ends the clip, which flushes a model that looks ahead. It may then be empty.
            **options: The keywords that `VAE` lists.
        """
        posterior, state = dispatch.run_step(self.spec, self, "encode", x, state, last, options)
        return cast(Posterior, posterior), state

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
        """Decodes a clip's next latent frames, and returns the frames that are ready with the state for the next step.

        Args:
            z: The raw latents.
            state: What the previous step returned, or None to start a clip.
            last: Whether this chunk ends the clip, which flushes a model that looks ahead. It may then be empty.
            as_uint8: Whether to return levels from 0 to 255, as `decode` does.
            **options: The keywords that `VAE` lists.
        """
        frames, state = dispatch.run_step(self.spec, self, "decode", z, state, last, options, as_uint8)
        return cast(Array, frames), state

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
        """Compiles ahead of time, side by side, what calls with these options will need, and returns when it is ready.

        Args:
            shapes: The shapes of the pixels, in either direction. One length stands for all, in a model that streams.
            direction: "encode" or "decode".
            stream: Whether to compile `encode_step` or `decode_step`, for a clip's start and then one chunk at a time.
                Steps share the programs of whole calls that have the same chunk.
            tiles: The tiles that the calls will have.
            as_uint8: Whether the calls will decode to uint8.
            **options: The keywords that `VAE` lists.
        """
        if not isinstance(shapes, Sequence) or not all(isinstance(shape, Sequence) for shape in shapes):
            raise ValueError(f"shapes={shapes!r} must be a list of shapes of pixels, like [(1, 81, 480, 832, 3)].")
        spec = self.spec
        inputs = [dispatch.input_shape(spec, self, direction, tuple(shape), stream=stream) for shape in shapes]
        if len({(shape[0], *shape[-3:]) for shape in inputs}) > KEPT_STEPS // 2:
            raise ValueError(
                f"{len(inputs)} shapes were given, but only the programs of {KEPT_STEPS // 2} picture sizes are "
                "kept. Pad to fewer sizes, or wrap the call in a jax.jit of your own, which keeps its programs."
            )
        started = []
        for shape in inputs:
            arrays = flatten(self).samples
            call = Call.of(spec, direction, shape, options, arrays=arrays, tiles=tiles, as_uint8=as_uint8)
            started += dispatch.precompile(call, self, shape[TIME] if spec.is_video else 1, options, stream=stream)
        for precompiled in started:
            precompiled.executable.wait()

    def streaming_refusal(self, direction: str) -> str | None:
        """Returns why this model cannot "encode" or "decode" chunk by chunk exactly, or None if it can."""
        return self.spec.streaming(direction).refusal

    def normalize(self, z: Float[Array | np.ndarray, "*positions channels"]) -> Float[Array, "*patches packed"]:
        """Maps raw latents to the diffusion model's latent space. FLUX.2's is packed, as (channel, row, column)."""
        return scaling.normalize(self.spec, self, z)

    def denormalize(self, z: Float[Array | np.ndarray, "*patches packed"]) -> Float[Array, "*positions channels"]:
        """Maps the diffusion model's latents to raw ones, for `decode`."""
        return scaling.denormalize(self.spec, self, z)

    def latent_shape(self, pixel_shape: Sequence[int]) -> tuple[int, ...]:
        """Returns the shape that `encode` gives. A size that cannot round-trip is refused, naming valid ones."""
        return self.spec.latent_shape(pixel_shape)

    def pixel_shape(self, latent_shape: Sequence[int]) -> tuple[int, ...]:
        """Returns the shape that `decode` gives."""
        return self.spec.pixel_shape(latent_shape)

    def padded_shape(self, pixel_shape: Sequence[int]) -> tuple[int, ...]:
        """Returns the smallest shape that holds `pixel_shape` and has the model's form, such as 4k+1 frames."""
        return self.spec.padded_shape(pixel_shape)

    def pad(self, x: jax.Array | np.ndarray) -> jax.Array | np.ndarray:
        """Repeats the last frame, row and column up to `padded_shape`. Slice the decoded result back to `x.shape`."""
        for axis, size in enumerate(self.padded_shape(x.shape)):
            x = x if size == x.shape[axis] else _repeat_edge(x, axis, size - x.shape[axis])
        return x


def _repeat_edge(x: jax.Array | np.ndarray, axis: int, count: int) -> jax.Array | np.ndarray:
    """Pads one axis. `jnp.pad` slices every axis, which JAX refuses for one that an `Explicit` mesh axis splits."""
    if isinstance(x, np.ndarray):
        return np.pad(x, [(0, count * (index == axis)) for index in range(x.ndim)], mode="edge")
    sharding = jax.typeof(x).sharding
    if sharding.spec[axis]:
        whole = jax.P(*(None if index == axis else names for index, names in enumerate(sharding.spec)))
        mesh = sharding.mesh if isinstance(x, jax.core.Tracer) else cast(jax.NamedSharding, x.sharding).mesh
        x = jax.sharding.reshard(x, jax.NamedSharding(mesh, whole))
    edge = jax.lax.slice_in_dim(x, -1, None, axis=axis)
    return jnp.concatenate([x, *[edge] * count], axis)


@functools.lru_cache(16)
def _inferred_spec(declared: Spec, model: Structure) -> Spec:
    return infer_spec(declared, model.signature.tree)


def _check_networks(encoder: object, decoder: object) -> None:
    if encoder is None and decoder is None:
        raise ValueError("A VAE needs an encoder, a decoder or both. For a published model, use jaxvae.load.")
    for name, network in (("encoder", encoder), ("decoder", decoder)):
        if isinstance(network, type) or not (network is None or callable(network)):
            raise ValueError(f"{name}={network!r} is not a network. Pass a module that takes an array, or None.")


def _channels(name: str, count: int | None) -> int:
    if count is None or not is_count(count):
        raise ValueError(f"{name}={count!r} must be a whole number, at least 1.")
    return int(count)


def _per_channel(name: str, value: float | Sequence[float], channels: int) -> tuple[float, ...]:
    values = np.asarray(value, np.float64).ravel()
    if len(values) not in (1, channels) or not np.isfinite(values).all() or (name == "scale" and not values.all()):
        raise ValueError(f"{name}={value!r} must be one finite number, or {channels} of them; a scale cannot be 0.")
    return tuple(values.tolist())
