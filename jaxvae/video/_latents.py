"""The latent file: a safetensors file with one tensor, and the facts needed to restore the clip.

The safetensors library writes only whole tensors and reads through a memory map, so memory would grow with the clip
either way. Here it checks the header, and the frames, which lie one after another, are read and written directly.
"""

import json
import math
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import ArrayLike
from safetensors import SafetensorError, safe_open

from jaxvae.video._clip import MAX_PIXELS, Clip
from jaxvae.video._paths import PathLike, atomic_file, check_input

VERSION = 1
MAX_HEADER_BYTES = 1 << 20
MAX_FRAME_VALUES = 4 * MAX_PIXELS

_VERSION_KEY = "jaxvae_latents_version"
_TENSOR = "latents"
_DTYPE = np.dtype("<f4")
_LENGTH = struct.Struct("<Q")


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
    """

    clip: Clip
    frames: int
    family: str
    model: str
    shape: tuple[int, ...]


class LatentReader:
    """A latent file. Iterating gives its latent frames one by one, each `(height, width, channels)` float32."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        self._start = _data_start(self.path)
        self.header = _read_header(self.path)

    def __iter__(self) -> Iterator[np.ndarray]:
        shape = self.header.shape[-3:]
        with self.path.open("rb") as file:
            file.seek(self._start)
            for index in range(math.prod(self.header.shape[:-3])):
                frame = np.frombuffer(file.read(math.prod(shape) * _DTYPE.itemsize), _DTYPE).reshape(shape)
                if not np.isfinite(frame).all():
                    raise ValueError(f"{self.path} holds NaN or infinite values in latent frame {index}")
                yield frame


@contextmanager
def latent_writer(
    path: PathLike, clip: Clip, *, family: str, model: str, frame_axes: tuple[int, ...]
) -> Iterator[Callable[[ArrayLike, int], None]]:
    """Yields `write(latents, frames)`, which appends `(time, height, width, channels)` latents to a new file.

    `frames` is the length of the source so far; the last one given is stored. `frame_axes` are the stored tensor's
    axes in front of height, with -1 for the frames. The file appears when the block ends.
    """
    frame_shape: tuple[int, ...] = ()
    latent_frames = source_frames = 0

    def write(latents: ArrayLike, frames: int) -> None:
        nonlocal frame_shape, latent_frames, source_frames
        values = np.ascontiguousarray(latents, _DTYPE)
        if values.ndim != 4 or (frame_shape and values.shape[1:] != frame_shape):
            raise ValueError(f"latents must be (time, height, width, channels), of one size; got {values.shape}")
        if not np.isfinite(values).all():
            raise ValueError(f"the latents for {path} hold NaN or infinite values")
        file.write(values.tobytes())
        frame_shape, latent_frames, source_frames = values.shape[1:], latent_frames + len(values), frames

    # The length is known only at the end, so the header gets room for the largest numbers, and is padded with spaces.
    room = len(_serialise(LatentHeader(clip, 2**64, family, model, (2**64,) * 5)))
    room += -room % 8
    with atomic_file(Path(path)) as draft, draft.open("wb") as file:
        file.seek(_LENGTH.size + room)
        yield write
        if latent_frames == 0:
            raise ValueError(f"there are no latents to write to {path}")
        shape = (*(latent_frames if axis == -1 else axis for axis in frame_axes), *frame_shape)
        _write_header(file, LatentHeader(clip, source_frames, family, model, shape), room)


def _write_header(file: BinaryIO, header: LatentHeader, room: int) -> None:
    file.seek(0)
    file.write(_LENGTH.pack(room) + _serialise(header).ljust(room))


def _serialise(header: LatentHeader) -> bytes:
    facts = {_VERSION_KEY: VERSION, "family": header.family, "model": header.model, "frames": header.frames}
    # A name that is not valid Unicode would make the header invalid JSON.
    metadata = {key: str(value).encode(errors="replace").decode() for key, value in (facts | vars(header.clip)).items()}
    tensor = {"dtype": "F32", "shape": header.shape, "data_offsets": [0, math.prod(header.shape) * _DTYPE.itemsize]}
    return json.dumps({"__metadata__": metadata, _TENSOR: tensor}).encode()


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


def _read_header(path: Path) -> LatentHeader:
    try:
        with safe_open(path, framework="numpy") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_slice(name) for name in list(file.keys())}
            layout = {name: (tensor.get_dtype(), tuple(tensor.get_shape())) for name, tensor in tensors.items()}
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated or damaged ({error}); copy it or encode it again") from error
    if _VERSION_KEY not in metadata:
        raise ValueError(f"{path} is a safetensors file but not a latent file; `jaxvae encode` makes one")
    if metadata[_VERSION_KEY] != str(VERSION):
        raise ValueError(
            f"{path} is a latent file of version {metadata[_VERSION_KEY][:20]}, and this release reads up to version "
            f"{VERSION}; upgrade jaxvae"
        )
    try:
        return _parse(metadata, layout)
    except KeyError as error:
        raise ValueError(f"{path} is not a valid latent file: it lacks {error}") from None
    except ValueError as error:
        raise ValueError(f"{path} is not a valid latent file: {error}") from None


def _parse(metadata: dict[str, str], layout: dict[str, tuple[str, tuple[int, ...]]]) -> LatentHeader:
    dtype, shape = layout[_TENSOR]
    is_one_clip = 0 not in shape and (len(shape) == 4 or (len(shape) == 5 and 1 in shape[:2]))
    if len(layout) != 1 or dtype != "F32" or not is_one_clip:
        raise ValueError(f"it must hold one float32 tensor with the frames of one clip, not {dtype} {shape}")
    if math.prod(shape[-3:]) > MAX_FRAME_VALUES:
        raise ValueError(f"a latent frame of shape {shape[-3:]} is over the limit of {MAX_FRAME_VALUES} values")
    frames, height, width, primaries, transfer = (
        int(metadata[key]) for key in ("frames", "height", "width", "primaries", "transfer")
    )
    if frames < 1:
        raise ValueError(f"it claims {frames} frames")
    clip = Clip(height, width, _ratio(metadata["rate"]), _ratio(metadata["pixel_aspect"]), primaries, transfer)
    return LatentHeader(clip, frames, metadata["family"], metadata["model"], shape)


def _ratio(text: str) -> Fraction:
    """Parses `25` or `30000/1001`. `Fraction` itself would also work out `1e999999999`."""
    numerator, _, denominator = text.partition("/")
    if int(denominator or 1) == 0:
        raise ValueError(f"{text} is not a ratio")
    return Fraction(int(numerator), int(denominator or 1))
