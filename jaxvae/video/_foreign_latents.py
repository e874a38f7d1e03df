"""Reads latents that another tool wrote. What neither the file nor its shape settles, the caller must say."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from jaxvae.checkpoints import FLOAT_DTYPES, Contents, LazyTensor, listing, read_weights
from jaxvae.families import families
from jaxvae.families.common.interop import LatentSpace
from jaxvae.models import VAE
from jaxvae.video._clip import Clip
from jaxvae.video._header import ENCODER_KEY, VERSION_KEY, LatentHeader, parse_clip
from jaxvae.video._latent_formats import COMFYUI_MARK, COMFYUI_TENSOR, interop_of
from jaxvae.video._latents import frame_axes, latent_shape, storable
from jaxvae.video._paths import check_input

_MUSUBI_TENSOR = re.compile(r"latents_(\d+x)?\d+x\d+_\w+")
_OLD_COMFYUI_SCALE = 0.18215
_LAYOUT = re.compile(r"b?(c?t|tc|c)?hw|b?t?hwc")
# The orders in use, by rank: PyTorch's, the one with time first (CogVideoX's pipelines, TAEHV), and channels last.
_LAYOUTS = {5: ("bcthw", "btchw", "bthwc"), 4: ("cthw", "tchw", "thwc"), 3: ("chw", "hwc")}


def is_latent_file(path: Path) -> bool:
    """Returns whether a file is in jaxvae's own format for latents."""
    return VERSION_KEY in _read(path).metadata


def is_preview(family: str, vae: VAE) -> bool:
    """Tells whether a tiny autoencoder meets another family's latents, or another family meets a tiny one's."""
    records = [families().get(name) for name in (family, vae.family)]
    return family != vae.family and any(record and record.interop.distilled_on for record in records)


class ForeignLatents:
    """Reads ComfyUI's `.latent`, a file from musubi-tuner's cache, or a tensor in a PyTorch, NumPy or safetensors file.

    Args:
        path: The file. No code in it is run.
        tensor: Which tensor, if the file has several.
    """

    def __init__(self, path: Path, tensor: str | None = None) -> None:
        self.path = path
        contents = _read(path)
        self._tensors, self._metadata = contents.tensors, contents.metadata
        known = [name for name in self._tensors if self._tool_of(name)]
        names = [tensor] if tensor is not None else known or list(self._tensors)
        if len(names) != 1 or names[0] not in self._tensors:
            held = listing(self._tensors, 8)
            raise ValueError(f"{path} holds {len(self._tensors)} tensors ({held}); name the latents with --tensor")
        self._tensor, self._tool = self._tensors[names[0]], self._tool_of(names[0])
        dtype, shape = self._tensor.dtype, self._tensor.shape
        if dtype not in FLOAT_DTYPES or len(shape) not in _LAYOUTS or 0 in shape:
            raise ValueError(f"{path} holds {dtype} of shape {shape}, but latents are floats with 3, 4 or 5 axes")

    def latents(
        self, vae: VAE, *, layout: str | None, normalized: bool | None, item: int | None
    ) -> tuple[np.ndarray, LatentHeader]:
        """Returns raw latents as `vae.decode` takes them, and the clip that they stand for.

        Args:
            vae: The model that they belong to.
            layout: The tensor's axes, such as "bcthw": batch, channels, time, height, width.
            normalized: Whether they are in the diffusion model's space.
            item: Which clip of a batch.
        """
        scale = self._scale(vae, None if normalized is None else "normalized" if normalized else "raw")
        if scale == "raw" and interop_of(vae).distilled_on == "normalized":
            raise ValueError(
                f"{self.path} holds raw latents, but {vae.family} takes only normalised ones and does not know the "
                "large model's scaling; decode them with the large model, or save its `normalize(latents)` first"
            )
        # Normalising may pack several positions into the channels of one.
        channels = vae.spec.normalized_channels if scale == "normalized" else vae.latent_channels
        layouts, questions = self._layouts(vae, layout, channels), []
        if len(layouts) > 1:
            questions.append(f"the order of its axes, which may be {' or '.join(f'--layout {x}' for x in layouts)}")
        if scale is None:
            questions.append("whether they are --normalized, as a diffusion model gives them, or --raw from an encoder")
        if questions:
            shape = self._tensor.shape
            raise ValueError(f"{self.path} holds latents of shape {shape}, and does not say {'; nor '.join(questions)}")
        frames = storable(self._frames(vae, layouts[0], item), "float32", self.path)
        latents = frames.reshape(*frame_axes(vae), *frames.shape[1:])
        if self._tool == "comfyui" and COMFYUI_MARK not in self._tensors and normalized is None:
            latents = latents / np.float32(_OLD_COMFYUI_SCALE)
        latents = np.asarray(vae.denormalize(latents)) if scale == "normalized" else latents
        return latents, self._header(vae, latents.shape)

    def _tool_of(self, name: str) -> str | None:
        if name == COMFYUI_TENSOR:
            return "comfyui"
        return "musubi" if "architecture" in self._metadata and _MUSUBI_TENSOR.fullmatch(name) else None

    def _scale(self, vae: VAE, given: LatentSpace | None) -> LatentSpace | None:
        """Returns the scale that jaxvae wrote into the file, or else the caller's, or else the tool's."""
        interop, written = interop_of(vae), self._metadata.get("jaxvae_scale")
        if written in ("raw", "normalized"):
            if given not in (None, written):
                raise ValueError(f"{self.path} says that its latents are {written}; drop --{given}")
            return "raw" if written == "raw" else "normalized"
        if given is not None:
            return given
        if self._tool != "musubi":
            return interop.comfyui if self._tool else None
        stated = self._metadata["architecture"]
        for architecture in interop.musubi:
            if architecture.name == stated:
                return architecture.scale
        raise ValueError(
            f"{self.path} is from musubi-tuner's {stated}, which is not known to use {vae.family}; "
            "name the right model, or if this is the one, pass --normalized or --raw"
        )

    def _layouts(self, vae: VAE, stated: str | None, channels: int) -> list[str]:
        """Returns the layouts that fit the shape and read it differently."""
        shape = self._tensor.shape
        candidates: Sequence[str] = _LAYOUTS[len(shape)]
        if stated is not None:
            candidates = [stated.lower()]
            if not (_LAYOUT.fullmatch(candidates[0]) and "c" in candidates[0] and len(stated) == len(shape)):
                raise ValueError(
                    f"--layout {stated} does not describe {self.path}, of shape {shape}; give a letter for each axis, "
                    f"from batch, channels, time, height and width, like {' or '.join(_LAYOUTS[len(shape)])}"
                )
        elif self._tool == "musubi" or (self._tool and len(shape) == 5):
            candidates = candidates[:1]
        elif self._tool and len(shape) == 4:
            candidates = ["bchw"]
        fitting = [layout for layout in candidates if shape[layout.index("c")] == channels]
        if not fitting:
            raise ValueError(
                f"{self.path} holds latents of shape {shape}, but those of {vae.family} have {channels} channels; "
                "check --model and --layout"
            )
        # Where an axis of length 1 lies makes no difference.
        distinct = {tuple(axis for axis, size in zip(x, shape, strict=True) if size > 1): x for x in reversed(fitting)}
        return list(reversed(distinct.values()))

    def _frames(self, vae: VAE, layout: str, item: int | None) -> np.ndarray:
        """Returns the tensor as `(time, height, width, channels)`. To a model for pictures, a batch is frames."""
        missing = "".join(axis for axis in "bt" if axis not in layout)
        values = np.asarray(self._tensor).reshape((1,) * len(missing) + self._tensor.shape)
        values = values.transpose([(missing + layout).index(axis) for axis in "bthwc"])
        if item is None and (len(values) == 1 or vae.is_framewise):
            return values.reshape(-1, *values.shape[2:])
        if item is None or item >= len(values):
            raise ValueError(
                f"{self.path} holds a batch of {len(values)}; choose one with --item 0 to {len(values) - 1}"
            )
        return values[item]

    def _header(self, vae: VAE, shape: tuple[int, ...]) -> LatentHeader:
        """Returns the header. A file that jaxvae wrote records its encoder, and the clip's rate and unpadded size."""
        ours = {key.removeprefix("jaxvae_"): text for key, text in self._metadata.items() if key.startswith("jaxvae_")}
        *front, height, width, _ = vae.pixel_shape(shape)
        clip, frames = Clip(height, width), math.prod(front)
        with suppress(KeyError, ValueError):
            stated_clip, stated_frames = parse_clip(ours)
            if latent_shape(vae, stated_frames, stated_clip) == shape:
                clip, frames = stated_clip, stated_frames
        family, encoder = ours.get("family", vae.family), self._metadata.get(ENCODER_KEY, "")
        return LatentHeader(clip, frames, family, "", shape, encoder=encoder)


def _read(path: Path) -> Contents:
    check_input(path)
    with path.open("rb") as file:
        is_numpy = file.read(len(np.lib.format.MAGIC_PREFIX)) == np.lib.format.MAGIC_PREFIX
    try:
        if not is_numpy:
            return read_weights(path)
        array = np.lib.format.open_memmap(path, mode="r")
    except ValueError as error:
        reason = str(error).removeprefix(f"{path} ").split(". ")[0]
        raise ValueError(f"{path} is not a file of latents that can be read: {reason}") from error
    return Contents({"": LazyTensor(array.shape, array.dtype.name, lambda: array)})
