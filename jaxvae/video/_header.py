"""Reads and writes the header of a latent file."""

import json
import math
import shutil
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path

import jax.numpy as jnp
from safetensors import SafetensorError, safe_open

from jaxvae.files import atomic_write
from jaxvae.video._clip import MAX_PIXELS, Clip
from jaxvae.video._paths import check_input

VERSION_KEY = "jaxvae_latents_version"
ENCODER_KEY = "jaxvae_encoder"
ORIGIN_KEY = "jaxvae_origin"
MEAN, LOGVAR = "latents", "logvar"
MAX_HEADER_BYTES = 1 << 20
MAX_FRAME_VALUES = 4 * MAX_PIXELS

_VERSIONS = ("1", "2")
_DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}
_LENGTH = struct.Struct("<Q")

_TensorTypes = dict[str, tuple[str, tuple[int, ...]]]


@dataclass(frozen=True)
class LatentHeader:
    """What a latent file says about its contents.

    Attributes:
        clip: The size and rate of the source, before padding.
        frames: The length of the source, before padding.
        family: The family of the model that encoded it.
        model: That model's name, as it was given to `jaxvae.load`.
        shape: What the model's `decode` takes: `(1, time, height, width, channels)`, or from an image model
            `(frames, height, width, channels)`, or from Qwen-Image `(frames, 1, height, width, channels)`.
        dtype: The dtype of the stored values.
        has_logvar: Whether the posterior's log-variance is stored beside its mean.
        caption: The text that goes with the clip.
        metadata: Further entries to write. A header that was read has all of its file's.
        encoder: The fingerprint of the encoder that made the latents, or "" if the file does not have one.
    """

    clip: Clip
    frames: int
    family: str
    model: str
    shape: tuple[int, ...]
    dtype: str = "float32"
    has_logvar: bool = False
    caption: str = ""
    metadata: Mapping[str, str] = field(default_factory=dict, compare=False)
    encoder: str = ""

    @property
    def tensor_bytes(self) -> int:
        return math.prod(self.shape) * jnp.dtype(self.dtype).itemsize


def serialise(header: LatentHeader, room: int = 0) -> bytes:
    """Returns all that comes before the tensors, padded with spaces to fill `room`."""
    # Version 1 has one float32 tensor. A file that needs no more stays readable by every release.
    version = 2 if header.has_logvar or header.dtype != "float32" else 1
    facts = {VERSION_KEY: version, "family": header.family, "model": header.model, "frames": header.frames}
    optional = {key: text for key, text in {ENCODER_KEY: header.encoder, "caption": header.caption}.items() if text}
    contents: dict[str, object] = {
        "__metadata__": as_metadata({**header.metadata, **facts, **vars(header.clip), **optional})
    }
    code, size = next(code for code, name in _DTYPES.items() if name == header.dtype), header.tensor_bytes
    for index, name in enumerate([MEAN, LOGVAR] if header.has_logvar else [MEAN]):
        contents[name] = {"dtype": code, "shape": header.shape, "data_offsets": [index * size, (index + 1) * size]}
    text = json.dumps(contents).encode()
    length = max(len(text) + -len(text) % 8, room - _LENGTH.size)
    if length > MAX_HEADER_BYTES:
        raise ValueError(f"the caption takes a latent file's header past its limit of {MAX_HEADER_BYTES} bytes")
    return _LENGTH.pack(length) + text.ljust(length)


def as_metadata(facts: Mapping[str, object]) -> dict[str, str]:
    return {key: as_text(value) for key, value in facts.items()}


def as_text(value: object) -> str:
    """Returns a value as valid Unicode, which a header must be, although a file's name need not."""
    return str(value).encode(errors="replace").decode()


def read_metadata(path: Path) -> dict[str, str] | None:
    """Returns the metadata of any safetensors file, or None if the path does not hold a whole one."""
    try:
        if path.is_file():  # Opening a pipe would block.
            with safe_open(path, framework="numpy") as file:
                return file.metadata() or {}
    except (SafetensorError, OSError):
        pass
    return None


def update_metadata(path: Path, changes: Mapping[str, str]) -> None:
    """Replaces a safetensors file with a copy that has other metadata and the same tensors."""
    with atomic_write(path) as draft, path.open("rb") as old, draft.open("wb") as new:
        contents = json.loads(old.read(*_LENGTH.unpack(old.read(_LENGTH.size))))
        contents["__metadata__"] |= changes
        text = json.dumps(contents).encode()
        text += b" " * (-len(text) % 8)
        new.write(_LENGTH.pack(len(text)) + text)
        shutil.copyfileobj(old, new)


def read(path: Path) -> tuple[LatentHeader, dict[str, int]]:
    """Returns a file's header, and the offset at which each of its tensors starts."""
    start = _data_start(path)
    try:
        with safe_open(path, framework="numpy") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_slice(name) for name in file.offset_keys()}
            layout = {name: (tensor.get_dtype(), tuple(tensor.get_shape())) for name, tensor in tensors.items()}
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated or damaged ({error}); copy it or encode it again") from error
    if VERSION_KEY not in metadata:
        raise ValueError(f"{path} is a safetensors file but not a latent file; `jaxvae encode` makes one")
    if metadata[VERSION_KEY] not in _VERSIONS:
        raise ValueError(
            f"{path} is a latent file of version {metadata[VERSION_KEY][:20]}, and this release reads up to version "
            f"{_VERSIONS[-1]}; upgrade jaxvae"
        )
    try:
        header = _parse(metadata, layout)
    except KeyError as error:
        raise ValueError(f"{path} is not a valid latent file: it lacks {error}") from None
    except ValueError as error:
        raise ValueError(f"{path} is not a valid latent file: {error}") from None
    return header, {name: start + index * header.tensor_bytes for index, name in enumerate(layout)}


def _data_start(path: Path) -> int:
    check_input(path)
    with path.open("rb") as file:
        head = file.read(_LENGTH.size + 1)
    if head[_LENGTH.size :] != b"{":
        raise ValueError(f"{path} is not a latent file; `jaxvae encode` makes one")
    (length,) = _LENGTH.unpack_from(head)
    if length > MAX_HEADER_BYTES:
        raise ValueError(
            f"{path} has a header of {length} bytes, over the limit of {MAX_HEADER_BYTES} for latent files"
        )
    return _LENGTH.size + length


def _parse(metadata: dict[str, str], layout: _TensorTypes) -> LatentHeader:
    code, shape = layout[MEAN]
    is_one_clip = 0 not in shape and (len(shape) == 4 or (len(shape) == 5 and 1 in shape[:2]))
    if code not in _DTYPES or not is_one_clip:
        raise ValueError(f"it must hold floating-point values for the frames of one clip, not {code} {shape}")
    if layout.keys() - {MEAN, LOGVAR} or layout.get(LOGVAR, (code, shape)) != (code, shape):
        raise ValueError(f"beside {MEAN!r} it may hold only {LOGVAR!r}, of the same shape and dtype")
    if math.prod(shape[-3:]) > MAX_FRAME_VALUES:
        raise ValueError(f"a latent frame of shape {shape[-3:]} is over the limit of {MAX_FRAME_VALUES} values")
    clip, frames = parse_clip(metadata)
    family, model, caption = metadata["family"], metadata["model"], metadata.get("caption", "")
    dtype, encoder = _DTYPES[code], metadata.get(ENCODER_KEY, "")
    return LatentHeader(clip, frames, family, model, shape, dtype, LOGVAR in layout, caption, metadata, encoder)


def parse_clip(metadata: Mapping[str, str]) -> tuple[Clip, int]:
    """Returns the source's size and rate, and its length."""
    frames, height, width, primaries, transfer = (
        int(metadata[key]) for key in ("frames", "height", "width", "primaries", "transfer")
    )
    if frames < 1:
        raise ValueError(f"it claims {frames} frames")
    clip = Clip(height, width, _ratio(metadata["rate"]), _ratio(metadata["pixel_aspect"]), primaries, transfer)
    return clip, frames


def _ratio(text: str) -> Fraction:
    """Parses `25` or `30000/1001`. `Fraction` itself would also work out `1e999999999`."""
    numerator, _, denominator = text.partition("/")
    if int(denominator or 1) == 0:
        raise ValueError(f"{text} is not a ratio")
    return Fraction(int(numerator), int(denominator or 1))
