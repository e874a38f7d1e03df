"""What every VAE does with its two networks: validate, place, chunk and stream."""

import contextlib
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from jaxvae.kernels.conv.api import IMPLEMENTATIONS
from jaxvae.models._chunks import Schedule, run_chunks
from jaxvae.models._config import Config
from jaxvae.models._options import check_chunk, float_array, float_dtype, precision_name
from jaxvae.models._posterior import Posterior
from jaxvae.models._sizes import Sizes
from jaxvae.models._stream import StreamKind, StreamState, check_continues
from jaxvae.nn import Layer, Step
from jaxvae.parallel._entry import Placement
from jaxvae.parallel._layout import TIME, Split

Array = jax.Array | np.ndarray


class VAE(Sizes):
    """An autoencoder. Get one from `jaxvae.load`, `jaxvae.from_torch` or `jaxvae.models.build`.

    Videos are (batch, time, height, width, channels) and images (batch, height, width, channels), with pixels in
    [-1, 1]. `encode`, `decode` and the steps compile themselves once per shape, and take these keywords, none of
    which changes the result beyond rounding:

    - `mesh`: axes named batch, time, height and width split that dimension. By default the mesh set by
      `jax.set_mesh`, or else the one that the weights or the input lie on.
    - `split`: for a mesh with other axis names, like `{"height": "tp"}`.
    - `chunk`: latent frames per step and device along time. More is faster and takes more memory.
    - `implementation`: "mosaic_gpu", "xla" or "reference"; by default the fastest that applies.
    - `precision`: "highest" makes float32 true float32 on accelerators.
    - `remat`: recompute activations in the backward pass, which bounds its memory.
    """

    _class_name: ClassVar[str]
    _defaults: ClassVar[Mapping[str, Any]]
    _fixed: ClassVar[Mapping[str, Any]] = {}
    _ignored: ClassVar[frozenset[str]] = frozenset()

    encoder: Layer
    decoder: Layer

    def __init__(
        self,
        config: Mapping[str, Any],
        *,
        dtype: Any = "float32",
        param_dtype: Any = None,
        precision: Any = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.config = Config.complete(config, self._class_name, self._defaults, self._fixed, self._ignored)
        self.dtype = float_dtype("dtype", dtype)
        self.precision = precision_name(precision)
        self._build(self.config, rngs)
        stored = self.dtype if param_dtype is None else float_dtype("param_dtype", param_dtype)
        for _, parameter in nnx.to_flat_state(nnx.state(self, nnx.Param)):
            parameter.set_value(parameter[...].astype(stored))

    def encode(self, x: Array, **options: Any) -> Posterior:
        """Pixels to a distribution over raw latents, as diffusers' `encode(x).latent_dist`."""
        self.latent_shape(np.shape(x))
        return self._run("encode", x, None, last=True, **options)[0]

    def decode(self, z: Array, **options: Any) -> jax.Array:
        """Raw latents to pixels. A model with timestep conditioning also takes `timestep`."""
        self.pixel_shape(np.shape(z))
        return self._run("decode", z, None, last=True, **options)[0]

    def encode_step(
        self, x: Array, state: StreamState | None = None, *, last: bool = False, **options: Any
    ) -> tuple[Posterior, StreamState]:
        """Encodes a clip's next frames: 1 + k * `time_ratio` at the start, where `state` is None, then multiples."""
        self._check_streams("encode")
        shape = self._checked(np.shape(x), self.pixel_channels, "pixels")
        if state is not None and shape[1] % self._frame_multiple:
            raise ValueError(
                f"A chunk of {shape[1]} frames is not valid: after the first chunk, {self.family} takes multiples "
                f"of {self._frame_multiple}. Hold the rest back, and at the clip's end repeat its last frame."
            )
        self.latent_shape(shape if state is None else (shape[0], 1, *shape[2:]))
        return self._run("encode", x, state, last=last, **options)

    def decode_step(
        self, z: Array, state: StreamState | None = None, *, last: bool = False, **options: Any
    ) -> tuple[jax.Array, StreamState]:
        """Decodes a clip's next latent frames; `state=None` starts a clip. `last` flushes a model that looks ahead."""
        self._check_streams("decode")
        flushing = last and state is not None and self._looks_ahead("decode")
        self._checked(np.shape(z), self.latent_channels, "latents", fewest_frames=0 if flushing else 1)
        return self._run("decode", z, state, last=last, **options)

    def normalize(self, z: Array) -> jax.Array:
        """Raw latents to the diffusion model's latent space."""
        z, shift, scale = self._with_statistics(z)
        return ((z - shift) * scale).astype(z.dtype)

    def denormalize(self, z: Array) -> jax.Array:
        """The diffusion model's latents to raw ones, for `decode`."""
        z, shift, scale = self._with_statistics(z)
        return (z / scale + shift).astype(z.dtype)

    def streaming_refusal(self, direction: str) -> str | None:
        """Why this model cannot "encode" or "decode" chunk by chunk exactly, or None if it can."""
        return None if self.is_video else "it is an image model, which has no time to stream along"

    # What a family defines, beside the attributes of `Sizes` and its two networks.

    def _build(self, config: Config, rngs: nnx.Rngs) -> None:
        raise NotImplementedError

    def _statistics(self) -> tuple[Any, Any]:
        """(shift, scale), each a number or one per channel, such that normalised = (z - shift) * scale.

        None stands for a value that the checkpoint did not give.
        """
        raise NotImplementedError

    def _head(self, direction: str, frames: int) -> int:
        """How many of a clip's frames the first step takes. After it, the state must keep its shapes."""
        return frames if self.streaming_refusal(direction) else 1

    def _looks_ahead(self, direction: str) -> bool:
        return False

    def _condition(self, direction: str, batch: int, timestep: Any) -> Any:
        """The arrays that layers find in `Step.condition`."""
        if timestep is not None:
            raise ValueError(f"timestep={timestep!r} was given, but {self.family} takes none to {direction}; drop it.")

    def _advance(self, direction: str, x: jax.Array, state: Any, step: Step) -> tuple[jax.Array, Any]:
        return (self.encoder if direction == "encode" else self.decoder).advance(x, state, step)

    def _chunk(self, direction: str, shape: tuple[int, ...], place: Placement, chunk: int | None) -> int:
        """Latent frames per step, over all the devices along time."""
        return (chunk or 1) * place.layout.counts[TIME]

    # The machinery.

    def _run(
        self,
        direction: str,
        x: Array,
        state: StreamState | None,
        *,
        last: bool,
        mesh: Mesh | None = None,
        split: Split | None = None,
        chunk: int | None = None,
        implementation: str | None = None,
        precision: Any = None,
        remat: bool = False,
        timestep: Any = None,
    ) -> tuple[Any, StreamState]:
        x = float_array(x)
        check_chunk(chunk)
        if implementation not in (None, *IMPLEMENTATIONS):
            raise ValueError(f"implementation={implementation!r} is unknown; choose one of {IMPLEMENTATIONS}.")
        condition = self._condition(direction, len(x), timestep)
        place = Placement.find(mesh, split, (self, x, state))
        kind = StreamKind(direction, (len(x), *x.shape[-3:-1]), self.dtype.name, place.layout, self.config)
        if state is not None:
            check_continues(state, kind)

        frames = x.shape[TIME] if self.is_video else 1
        size = self._chunk(direction, x.shape, place, chunk) * (self.time_ratio if direction == "encode" else 1)
        head = self._head(direction, frames) if state is None else 0
        schedule = Schedule.of(frames, head, size, closes=last, flushes=self._looks_ahead(direction))
        call = _Call(direction, schedule, precision_name(precision) or self.precision)
        (result, layers), _ = place.call(
            _traced,
            call,
            place.replicate(self),
            place.put(x, place.layout.without(TIME) if schedule.steps > 1 else None),
            place.put(state and state.layers),
            place.replicate(condition),
            implementation=implementation,
            remat=bool(remat),
        )
        return result, StreamState(layers, kind, finished=last)

    def _check_streams(self, direction: str) -> None:
        if reason := self.streaming_refusal(direction):
            raise ValueError(
                f"{self.family} cannot {direction} a stream: {reason}. Call {direction} on the whole input, and "
                "split it over a mesh if it does not fit on one device."
            )

    def _with_statistics(self, z: Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        self._checked(np.shape(z), self.latent_channels, "latents", fewest_frames=0)
        statistics = self._statistics()
        if any(s is None for s in statistics):
            raise ValueError(
                "The checkpoint does not say how its latents are scaled. Load it with family= (such as 'sdxl' or "
                "'cogvideox-5b'), or give the values with config=."
            )
        shift, scale = (jnp.asarray(s, jnp.float32).reshape((1,) * (z.ndim - 1) + (-1,)) for s in statistics)
        return jnp.asarray(float_array(z)), shift, scale


class _Call(NamedTuple):
    direction: str
    schedule: Schedule
    precision: str | None


def _traced(call: _Call, vae: VAE, x: jax.Array, state: Any, condition: Any) -> tuple[Any, None]:
    def advance(chunk: jax.Array, state: Any, first: bool, last: bool) -> tuple[jax.Array, Any]:
        return vae._advance(call.direction, chunk.astype(vae.dtype), state, Step(first, last, condition))

    with jax.default_matmul_precision(call.precision) if call.precision else contextlib.nullcontext():
        y, state = run_chunks(advance, x if vae.is_video else x[:, None], state, call.schedule)
    y, state = y if vae.is_video else y.squeeze(TIME), None if call.schedule.closes else state
    if call.direction == "decode":
        return (y, state), None
    mean, logvar = jnp.split(y, [vae.latent_channels], -1)
    return (Posterior(mean, jnp.broadcast_to(jnp.clip(logvar, -30, 20), mean.shape)), state), None
