"""Reads the tiles that a diffusers autoencoder would use from its attributes, which differ from class to class."""

from typing import Any

from diffusers.utils import logging

from jaxvae.models import VAE, Tiles

_TIME_SWITCHES = {"encode": "use_framewise_encoding", "decode": "use_framewise_decoding"}


def tiles_of(shell: Any, vae: VAE, direction: str) -> Tiles | bool:
    """What to pass as `tiles=`. `enable_tiling` sets the attributes, and so do scripts."""
    sizes: dict[str, Any] = {}
    if getattr(shell, "use_tiling", False):
        sides = [_side(shell, name) for name in ("height", "width")]
        sizes["size"], sizes["stride"] = zip(*sides, strict=True)
    if getattr(shell, _TIME_SWITCHES[direction], False):
        if vae.tiles is not None and vae.tiles.frames is not None:
            sizes["frames"], sizes["frame_stride"] = (
                shell.tile_sample_min_num_frames,
                shell.tile_sample_stride_num_frames,
            )
        else:
            logging.get_logger("diffusers").warning(
                f"{_TIME_SWITCHES[direction]} has no effect: jaxvae takes this model's clips in exact chunks, which "
                "saves memory without the seams of tiles in time."
            )
    return Tiles(**sizes) if sizes else False


def _side(shell: Any, name: str) -> tuple[int, int]:
    """A tile's size and stride along the height or the width, in pixels."""
    size = _first(shell, f"tile_sample_min_{name}", "tile_sample_min_size")
    size = size[0] if isinstance(size, list | tuple) else size
    if (shared := getattr(shell, f"tile_sample_min_overlap_{name}", None)) is not None:
        return size, size - shared
    overlap = _first(shell, f"tile_overlap_factor_{name}", "tile_overlap_factor")
    return size, getattr(shell, f"tile_sample_stride_{name}") if overlap is None else round(size * (1 - overlap))


def _first(shell: Any, *names: str) -> Any:
    return next((getattr(shell, name) for name in names if hasattr(shell, name)), None)
