"""Reads the tiles that a diffusers autoencoder would use from its attributes, which differ from class to class."""

from typing import Any

from jaxvae.models import VAE, Tiles

TIME_SWITCHES = {"encode": "use_framewise_encoding", "decode": "use_framewise_decoding"}


def tiles_of(shell: Any, vae: VAE, direction: str) -> Tiles | bool:
    """What to pass as `tiles=`. `enable_tiling` sets the attributes, and so do scripts."""
    sizes: dict[str, Any] = {}
    if getattr(shell, "use_tiling", False):
        sides = [_side(shell, name, vae.space_ratio, direction) for name in ("height", "width")]
        sizes["size"], sizes["stride"] = zip(*sides, strict=True)
    if getattr(shell, TIME_SWITCHES[direction], False) and tiles_in_time(vae):
        sizes["frames"], sizes["frame_stride"] = shell.tile_sample_min_num_frames, shell.tile_sample_stride_num_frames
    return Tiles(**sizes) if sizes else False


def tiles_in_time(vae: VAE) -> bool:
    """Returns whether jaxvae has diffusers' tiles along time for this model."""
    return vae.tiles is not None and vae.tiles.frames is not None


def _side(shell: Any, side: str, ratio: int, direction: str) -> tuple[int, int]:
    """Returns a tile's size and stride along the height or the width, in pixels."""
    size_name = _first(shell, f"tile_sample_min_{side}", "tile_sample_min_size") or "tile_sample_min_size"
    size = getattr(shell, size_name)
    size = size[0] if isinstance(size, list | tuple) else size
    if not size:
        raise ValueError(
            f"The size of this model's tiles is not known. Load it with family=, or set {size_name} in pixels and "
            "tile_latent_min_size in latents."
        )
    # Some classes keep the size twice. Where the two disagree, diffusers joins tiles that do not belong side by side.
    latent_name = _first(shell, f"tile_latent_min_{side}", "tile_latent_min_size")
    if latent_name and getattr(shell, latent_name) * ratio != size:
        raise ValueError(
            f"{size_name} is {size} and {latent_name} is {getattr(shell, latent_name)}, but they must give one size, "
            f"at {ratio} pixels for each latent. Set both, such as to {size // ratio * ratio} and {size // ratio}."
        )
    if (shared := getattr(shell, f"tile_sample_min_overlap_{side}", None)) is not None:
        return size, size - shared
    if (factor_name := _first(shell, f"tile_overlap_factor_{side}", "tile_overlap_factor")) is None:
        return size, getattr(shell, f"tile_sample_stride_{side}")

    # diffusers rounds the step from tile to tile on the input's side, and the part that it keeps on the output's.
    factor, latents = getattr(shell, factor_name), size // ratio
    if direction == "encode":
        step, kept = int(size * (1 - factor)), ratio * (latents - int(latents * factor))
    else:
        step, kept = ratio * int(latents * (1 - factor)), size - int(size * factor)
    if step != kept:
        raise ValueError(
            f"With {factor_name}={factor}, tiles of {size} pixels would start {step} apart but cover {kept} each. "
            f"Choose a factor that makes the overlap a multiple of {ratio} pixels."
        )
    return size, step


def _first(shell: Any, *names: str) -> str | None:
    return next((name for name in names if hasattr(shell, name)), None)
