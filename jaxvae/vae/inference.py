"""Infers the `Spec` of a user's own encoder and decoder by tracing them: their ratios, and how they can be streamed.

The result is cached by the networks' structure, so it is inferred again when a layer or a setting changes. It rests on
a few sizes only, which is why every `Executable` checks its result's shape against it.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax

from jaxvae.nn import Adapter, LayerLike, State, Step, TooFewFrames
from jaxvae.parallel.mesh import TIME, Layout, using
from jaxvae.runtime.frames import FrameRatio, UniformFrames
from jaxvae.runtime.spec import Model, Shape, Spec, Streaming
from jaxvae.runtime.step import advance_any_network
from jaxvae.runtime.weights import Structure

_LATENTS = 8
"""The frames, rows and columns of the latents with which a decoder is tried."""
_FRAMES, _SIDE = 64, 256
"""The frames and the side of the pixels with which an encoder alone is tried: multiples of any likely ratio."""
_LONGEST_WAIT = 32
"""The most latent frames that a network may take before its steps become alike."""


def infer_spec(declared: Spec, model: Model) -> Spec:
    """Returns `declared` with the ratios and the streaming of the model's networks, either of which may be None."""
    networks = [None if network is None else Adapter(network) for network in (model.encoder, model.decoder)]
    with using(layout=Layout(), implementation="reference", remat=False):
        return _infer(declared, Structure.of(networks))


def with_streaming(spec: Spec, encoder: LayerLike, decoder: LayerLike, latent_size: Sequence[int]) -> Spec:
    """Returns a `Spec` whose ratios are known with the streaming of its networks, which take latents of this size."""
    if spec.frames is None:
        return spec
    rows, columns = latent_size
    pixels = (rows * spec.space_ratio, columns * spec.space_ratio)
    encodes = _Probe(Adapter(encoder), spec, pixels, spec.pixel_channels)
    decodes = _Probe(Adapter(decoder), spec, (rows, columns), spec.latent_channels)
    with using(layout=Layout(), implementation="reference", remat=False):
        encoding, decoding = (
            encodes.streaming(spec.frames.frames_of, int),
            decodes.streaming(int, spec.frames.frames_of),
        )
    return dataclasses.replace(spec, encoding=encoding, decoding=decoding)


@functools.lru_cache(16)
def _infer(declared: Spec, networks: Structure) -> Spec:
    encoder, decoder = networks.signature.tree
    decodes = decoder and _Probe(decoder, declared, (_LATENTS,) * 2, declared.latent_channels)
    spec = (
        _decoders_sizes(decodes)
        if decodes
        else _encoders_sizes(_Probe(encoder, declared, (_SIDE,) * 2, declared.pixel_channels))
    )
    encodes = encoder and _Probe(encoder, spec, (_LATENTS * spec.space_ratio,) * 2, spec.pixel_channels)
    if encodes:
        _check_encoder(encodes)
    if spec.frames is None:
        return spec
    encoding = encodes.streaming(spec.frames.frames_of, int) if encodes else Streaming()
    decoding = decodes.streaming(int, spec.frames.frames_of) if decodes else Streaming()
    return dataclasses.replace(spec, encoding=encoding, decoding=decoding)


@dataclasses.dataclass(frozen=True)
class _Probe:
    """Traces one network on inputs of one picture size."""

    network: Adapter
    spec: Spec
    size: tuple[int, ...]
    channels: int

    def shape(self, frames: int) -> Shape:
        """Returns the shape of the result for a whole clip, with an axis of time in any case."""
        try:
            return self._trace(frames, None, Step())[0].shape
        except Exception as error:
            shape = (1, *[frames] * self.spec.is_video, *self.size, self.channels)
            error.add_note(
                f"jaxvae.VAE was trying this {type(self.network.fn).__name__} on an array of {shape}. Arrays are "
                "channels-last; check latent_channels, pixel_channels and is_video."
            )
            raise

    def streaming(self, frames_in: Callable[[int], int], frames_out: Callable[[int], int]) -> Streaming:
        """Finds the shortest start after which all steps are alike. The functions give lengths by latent frames."""
        more_in, more_out = frames_in(2) - frames_in(1), frames_out(2) - frames_out(1)
        for latents in range(1, _LONGEST_WAIT + 1):
            try:
                start, state = self._trace(frames_in(latents), None, Step(first=True, last=False))
                later, after = self._trace(more_in, state, Step(first=False, last=False))
            except TooFewFrames:
                continue
            except ValueError as refusal:
                return Streaming(str(refusal).rstrip("."))
            if after == state and later.shape[TIME] == more_out:
                return Streaming(first=frames_in(latents), looks_ahead=start.shape[TIME] != frames_out(latents))
        return Streaming(f"its steps still differ from each other after {_LONGEST_WAIT} latent frames")

    def _trace(self, frames: int, state: State, step: Step) -> tuple[jax.ShapeDtypeStruct, State]:
        def advance(network: Adapter, x: jax.Array, state: State) -> tuple[jax.Array, State]:
            return advance_any_network(network.fn, x, state, step, self.spec)

        is_scaled = self.spec.scales_to_float16
        x = jax.ShapeDtypeStruct((1, frames, *self.size, self.channels), "float32" if is_scaled else self.spec.dtype)
        with using(scales_to_float16=is_scaled):
            return jax.eval_shape(advance, self.network, x, state)


def _decoders_sizes(probe: _Probe) -> Spec:
    latents = _LATENTS if probe.spec.is_video else 1
    _, frames, height, width, channels = probe.shape(latents)
    time, space = probe.shape(latents + 1)[TIME] - frames if probe.spec.is_video else 1, height // _LATENTS
    ratio = UniformFrames(time) if time > 1 and frames == time * latents else FrameRatio(time)
    if min(time, space) < 1 or (frames, height, width) != (
        ratio.frames_of(latents),
        _LATENTS * space,
        _LATENTS * space,
    ):
        raise ValueError(
            f"The decoder makes {(frames, height, width)} (time, height, width) of {(latents, _LATENTS, _LATENTS)}. A "
            "VAE's must multiply height and width by one whole number, and make r*n or r*(n-1)+1 frames of n. Other "
            "models run through jaxvae.shard and jaxvae.stream."
        )
    frames_rule = ratio if probe.spec.is_video else None
    return dataclasses.replace(probe.spec, space_ratio=space, frames=frames_rule, decoded_channels=channels)


def _encoders_sizes(probe: _Probe) -> Spec:
    def latents(frames: int) -> int | None:
        try:
            return probe.shape(frames)[TIME]
        except (ValueError, TypeError):  # Such as frames that do not fill the cells which it folds.
            return None

    if not probe.spec.is_video:
        return dataclasses.replace(probe.spec, space_ratio=max(_SIDE // probe.shape(1)[2], 1))
    has_lone_frame = latents(_FRAMES + 1) not in (None, latents(_FRAMES))
    _, count, rows, _, _ = probe.shape(_FRAMES + has_lone_frame)
    ratio = (FrameRatio if has_lone_frame else UniformFrames)(max(_FRAMES // max(count - has_lone_frame, 1), 1))
    return dataclasses.replace(probe.spec, space_ratio=max(_SIDE // rows, 1), frames=ratio)


def _check_encoder(probe: _Probe) -> None:
    spec = probe.spec
    latents, frames = (_LATENTS, spec.frames.frames_of(_LATENTS)) if spec.frames else (1, 1)
    _, *size, channels = probe.shape(frames)
    if tuple(size) != (expected := (latents, _LATENTS, _LATENTS)):
        raise ValueError(
            f"The encoder makes {tuple(size)} (time, height, width) of {(frames, *probe.size)}, but the "
            f"model's ratios call for {expected}. Each network must undo the other's ratios."
        )
    if channels - spec.latent_channels not in (0, 1, spec.latent_channels):
        raise ValueError(
            f"The encoder gives {channels} channels, but latent_channels={spec.latent_channels} calls for "
            f"{2 * spec.latent_channels} (means, then log-variances), or {spec.latent_channels} with no distribution."
        )
