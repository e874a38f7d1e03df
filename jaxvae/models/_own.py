"""Finds out, by tracing them, what a user's own encoder and decoder do to sizes and how they can be cut into steps."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxvae.models.options import is_count
from jaxvae.models.schedule import Pace
from jaxvae.nn import Step
from jaxvae.nn.adapter import Adapter
from jaxvae.nn.layer import TooFewFrames
from jaxvae.parallel.mesh import TIME

Network = Callable[[jax.Array], jax.Array]

_LATENTS = 8
"""Frames, rows and columns of the latents with which a decoder is tried."""
_FRAMES, _SIDE = 64, 256
"""Of the pixels with which an encoder alone is tried: multiples of any likely ratio."""
_LONGEST_WAIT = 32
"""The most latent frames that a network may take before its steps become alike."""


class Ratios(NamedTuple):
    time: int
    space: int
    lone_first_frame: bool
    """Whether n latent frames stand for `time` * (n - 1) + 1 frames, and not for `time` * n."""

    def frames(self, latents: int) -> int:
        return self.time * (latents - 1) + 1 if self.lone_first_frame else self.time * latents


def advance(network: Network, x: jax.Array, state: Any, step: Step, *, is_video: bool) -> tuple[jax.Array, Any]:
    """`Layer.advance` for a network that has only a `__call__`. An image model's does not see the axis of time."""
    before = jax.tree.leaves(network)
    if is_video:
        y, state = Adapter(network).advance(x, state, step)
    else:
        y = network(x.squeeze(TIME))[:, None]
    if any(old is not new for old, new in zip(before, jax.tree.leaves(network), strict=False)):
        raise ValueError(
            f"Calling this {type(network).__name__} changes its variables, as dropout and batch norms do in training, "
            "and a VAE's calls would lose the change. Call its eval() first, or train it through jaxvae.shard."
        )
    return y.astype(x.dtype), state


@dataclasses.dataclass(frozen=True)
class Probe:
    """Traces one network on inputs of one picture size."""

    network: Any
    side: int
    channels: int
    dtype: Any
    is_video: bool

    def shape(self, frames: int) -> tuple[int, ...]:
        """Of the result for a whole clip, with an axis of time in any case."""
        try:
            return self._trace(frames, None, Step())[0].shape
        except Exception as error:
            shape = (1, *[frames] * self.is_video, self.side, self.side, self.channels)
            error.add_note(
                f"jaxvae.VAE was trying this {type(self.network).__name__} on an array of {shape}. Arrays are "
                "channels-last; check latent_channels, pixel_channels and is_video."
            )
            raise

    def pace(self, frames_in: Callable[[int], int], frames_out: Callable[[int], int]) -> Pace | str:
        """How to cut its input, or why it cannot be cut. The functions give a clip's lengths by its latent frames."""
        more_in, more_out = frames_in(2) - frames_in(1), frames_out(2) - frames_out(1)
        for latents in range(1, _LONGEST_WAIT + 1):
            try:
                start, state = self._trace(frames_in(latents), None, Step(first=True, last=False))
                later, after = self._trace(more_in, state, Step(first=False, last=False))
            except TooFewFrames:
                continue
            except ValueError as refusal:
                return str(refusal).rstrip(".")
            if after == state and later.shape[TIME] == more_out:
                return Pace(first=frames_in(latents), looks_ahead=start.shape[TIME] != frames_out(latents))
        return f"its steps still differ from each other after {_LONGEST_WAIT} latent frames"

    def _trace(self, frames: int, state: Any, step: Step) -> tuple[jax.ShapeDtypeStruct, Any]:
        x = jax.ShapeDtypeStruct((1, frames, self.side, self.side, self.channels), self.dtype)

        def traced(held: Adapter, x: jax.Array, state: Any) -> tuple[jax.Array, Any]:
            return advance(held.fn, x, state, step, is_video=self.is_video)

        return jax.eval_shape(traced, Adapter(self.network), x, state)  # A plain function is no pytree.


class Findings(NamedTuple):
    ratios: Ratios
    decoded_channels: int | None
    encode: Pace | str
    decode: Pace | str

    def pace(self, direction: str) -> Pace | str:
        return self.encode if direction == "encode" else self.decode


def check_arguments(encoder: Any, decoder: Any, **channels: Any) -> None:
    if encoder is None and decoder is None:
        raise ValueError("A VAE needs an encoder, a decoder or both. For a published model, use jaxvae.load.")
    for name, network in (("encoder", encoder), ("decoder", decoder)):
        if isinstance(network, type) or not (network is None or callable(network)):
            raise ValueError(f"{name}={network!r} is not a network. Pass a module that takes an array, or None.")
    for name, count in channels.items():
        if not is_count(count):
            raise ValueError(f"{name}={count!r} must be a whole number, at least 1.")


def per_channel(name: str, value: Any, channels: int) -> tuple[float, ...]:
    values = np.asarray(value, np.float64).ravel()
    if len(values) not in (1, channels) or not np.isfinite(values).all() or (name == "scale" and not values.all()):
        raise ValueError(f"{name}={value!r} must be one finite number, or {channels} of them; a scale cannot be 0.")
    return tuple(values.tolist())


def examine(
    encoder: Any, decoder: Any, latent_channels: int, pixel_channels: int, dtype: Any, is_video: bool
) -> Findings:
    """Either network may be None. Where there are two, each must undo what the other does to sizes."""
    decodes = Probe(decoder, _LATENTS, latent_channels, dtype, is_video)
    encodes = Probe(encoder, _SIDE, pixel_channels, dtype, is_video)
    ratios, decoded_channels = (_encoders_ratios(encodes), None) if decoder is None else _decoders_ratios(decodes)
    if encoder is not None:
        encodes = dataclasses.replace(encodes, side=_LATENTS * ratios.space)
        _check_encoder(encodes, ratios, latent_channels)

    def pace(probe: Probe, *lengths: Callable[[int], int]) -> Pace | str:
        return probe.pace(*lengths) if is_video and probe.network is not None else Pace()

    return Findings(ratios, decoded_channels, pace(encodes, ratios.frames, int), pace(decodes, int, ratios.frames))


def _decoders_ratios(probe: Probe) -> tuple[Ratios, int]:
    latents = _LATENTS if probe.is_video else 1
    _, frames, height, width, channels = probe.shape(latents)
    time = probe.shape(latents + 1)[TIME] - frames if probe.is_video else 1
    ratios = Ratios(time, height // _LATENTS, lone_first_frame=time == 1 or frames != time * latents)
    if min(time, ratios.space) < 1 or (frames, height, width) != (
        ratios.frames(latents),
        *[_LATENTS * ratios.space] * 2,
    ):
        raise ValueError(
            f"The decoder makes {(frames, height, width)} (time, height, width) of {(latents, _LATENTS, _LATENTS)}. A "
            "VAE's must multiply height and width by one whole number, and make r*n or r*(n-1)+1 frames of n. Other "
            "models run through jaxvae.shard and jaxvae.stream."
        )
    return ratios, channels


def _encoders_ratios(probe: Probe) -> Ratios:
    def latents(frames: int) -> int | None:
        try:
            return probe.shape(frames)[TIME]
        except (ValueError, TypeError):  # Such as frames that do not fill the cells which it folds.
            return None

    one_more = latents(_FRAMES + 1) if probe.is_video else 1
    even = latents(_FRAMES) if probe.is_video else 1
    is_lone = not probe.is_video or (one_more is not None and one_more != even)
    _, count, rows, _, _ = probe.shape(_FRAMES + is_lone if probe.is_video else 1)
    return Ratios(_FRAMES // max(count - is_lone, 1) if probe.is_video else 1, _SIDE // rows, is_lone)


def _check_encoder(probe: Probe, ratios: Ratios, latent_channels: int) -> None:
    latents = _LATENTS if probe.is_video else 1
    frames, expected = ratios.frames(latents), (latents, _LATENTS, _LATENTS)
    _, *size, channels = probe.shape(frames)
    if tuple(size) != expected:
        raise ValueError(
            f"The encoder makes {tuple(size)} (time, height, width) of {(frames, probe.side, probe.side)}, but the "
            f"model's ratios call for {expected}. Each network must undo the other's ratios."
        )
    if channels not in (latent_channels, latent_channels + 1, 2 * latent_channels):
        raise ValueError(
            f"The encoder gives {channels} channels, but latent_channels={latent_channels} calls for "
            f"{2 * latent_channels} (means, then log-variances), or {latent_channels} if there is no distribution."
        )
