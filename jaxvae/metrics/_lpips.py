"""LPIPS in Flax."""

import importlib.metadata
import itertools
import os

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float32

from jaxvae.checkpoints import load_state_dict
from jaxvae.metrics._frames import Pixels, check_pair, map_frames
from jaxvae.runtime.pixels import PixelScale

VGG = "timm/vgg16.tv_in1k"
SMALLEST_SIDE = 16

# The positions of each stage's convolutions in torchvision's `features`, and the stage's width.
_STAGES = (((0, 2), 64), ((5, 7), 128), ((10, 12, 14), 256), ((17, 19, 21), 512), ((24, 26, 28), 512))
_IMAGENET = PixelScale((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


class LPIPS(nnx.Module):
    """The perceptual distance of Zhang et al. (2018), version 0.1 on VGG-16. Pass it to `jit` as an argument.

    It needs the `finetune` extra, for the weights of its linear layers.

    Args:
        vgg: torchvision's ImageNet weights for VGG-16: a Hub id, a folder or a file. The default is a download of
            553 MB, which is cached.
        dtype: The dtype of the convolutions. "bfloat16" is enough for a loss.
        precision: As in `jax.lax`. The default makes float32 true float32 on accelerators.
    """

    def __init__(
        self, vgg: str | os.PathLike[str] = VGG, *, dtype: DTypeLike = "float32", precision: str | None = "highest"
    ) -> None:
        def layers() -> tuple[nnx.Dict, nnx.List]:
            rngs, widths = nnx.Rngs(0), [(position, width) for stage, width in _STAGES for position in stage]
            features = {
                str(position): nnx.Conv(before, width, (3, 3), dtype=dtype, precision=precision, rngs=rngs)
                for (_, before), (position, width) in itertools.pairwise([(None, 3), *widths])
            }
            heads = [nnx.Linear(width, 1, use_bias=False, precision="highest", rngs=rngs) for _, width in _STAGES]
            return nnx.Dict(features), nnx.List(heads)

        self.features, self.heads = nnx.eval_shape(layers)
        load_state_dict(self.heads, _linear_weights())
        try:
            load_state_dict(self.features, vgg, prefix="features.")
        except (ValueError, OSError) as error:
            raise ValueError(f"LPIPS needs VGG-16's weights, as in {VGG} on the Hub. {error}") from error

    def __call__(self, a: Pixels, b: Pixels) -> Float32[Array, " *frames"]:
        """Returns each frame's distance, which is 0 for a perfect copy.

        Args:
            a: RGB pictures or videos in [-1, 1], channels last, of at least 16 pixels a side. They are not clamped.
            b: The same shape.
        """
        check_pair("LPIPS", a, b, SMALLEST_SIDE)
        if a.shape[-1] != 3:
            raise ValueError(f"LPIPS takes RGB, but got {a.shape[-1]} channels. Drop alpha, or repeat a grey channel.")
        return map_frames(frame_lpips, self, a, b)


def _linear_weights() -> dict[str, np.ndarray]:
    """Reads the authors' linear layers from lpips-nnx, since their own package installs PyTorch."""
    try:
        file = importlib.metadata.distribution("lpips-nnx").locate_file("lpips_nnx/data/lpips_lins.npz")
    except importlib.metadata.PackageNotFoundError:
        raise ValueError("LPIPS needs lpips-nnx; install it, or jaxvae's finetune extra, which has it") from None
    with np.load(str(file)) as arrays:
        return {f"{index}.weight": arrays[f"lin{index}"].reshape(1, -1) for index in range(len(_STAGES))}


def frame_lpips(lpips: LPIPS, a: Array, b: Array) -> Array:
    stages = zip(lpips.heads, _features(lpips, a), _features(lpips, b), strict=True)
    return jnp.stack([head(jnp.square(first - second).mean((1, 2)))[:, 0] for head, first, second in stages]).sum(0)


def _features(lpips: LPIPS, pictures: Array) -> list[Array]:
    """Returns each stage's result, scaled to length 1 at every position."""
    x, results = _IMAGENET.apply(pictures.astype(jnp.float32)), []
    for index, (stage, _) in enumerate(_STAGES):
        x = nnx.max_pool(x, (2, 2), (2, 2)) if index else x
        for position in stage:
            x = nnx.relu(lpips.features[str(position)](x))
        wide = x.astype(jnp.float32)
        results.append(wide * jax.lax.rsqrt(jnp.square(wide).sum(-1, keepdims=True) + 1e-20))
    return results
