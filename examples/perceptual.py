"""LPIPS (Zhang et al., 2018) in Flax: how unlike two pictures look, as a distance between VGG-16's features."""

import importlib.util
import itertools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxvae.checkpoints import load_state_dict

VGG = "timm/vgg16.tv_in1k"  # torchvision's weights, on the Hub
SMALLEST_SIDE = 16

# The positions of each stage's convolutions in torchvision's `features`, and the stage's width.
STAGES = (((0, 2), 64), ((5, 7), 128), ((10, 12, 14), 256), ((17, 19, 21), 512), ((24, 26, 28), 512))
# ImageNet's mean and spread, for pixels in [-1, 1].
_MEAN, _SPREAD = np.float32([-0.030, -0.088, -0.188]), np.float32([0.458, 0.448, 0.450])


class LPIPS(nnx.Module):
    """Takes two batches of pictures, `(batch, height, width, 3)` in [-1, 1], and gives a distance for each pair."""

    def __init__(self, *, dtype: Any, rngs: nnx.Rngs) -> None:
        positions = [(position, width) for stage, width in STAGES for position in stage]
        self.features = nnx.Dict(
            {
                str(position): nnx.Conv(before, width, (3, 3), dtype=dtype, rngs=rngs)
                for (_, before), (position, width) in itertools.pairwise([(None, 3), *positions])
            }
        )
        self.heads = nnx.List([nnx.Linear(width, 1, use_bias=False, rngs=rngs) for _, width in STAGES])

    def __call__(self, a: jax.Array, b: jax.Array) -> jax.Array:
        stages = zip(self.heads, self._features(a), self._features(b), strict=True)
        return jnp.stack([head(jnp.square(ours - theirs)).mean((1, 2, 3)) for head, ours, theirs in stages]).sum(0)

    def _features(self, pictures: jax.Array) -> list[jax.Array]:
        """Each stage's result, scaled to length 1 at every position."""
        x, results = (pictures - _MEAN[None, None, None]) / _SPREAD[None, None, None], []
        for index, (stage, _) in enumerate(STAGES):
            x = nnx.max_pool(x, (2, 2), (2, 2)) if index else x
            for position in stage:
                x = nnx.relu(self.features[str(position)](x))
            wide = x.astype(jnp.float32)
            results.append(wide * jax.lax.rsqrt(jnp.square(wide).sum(-1, keepdims=True) + 1e-20))
        return results


def load(vgg: Any = VGG, heads: Any = None, dtype: Any = "float32") -> LPIPS:
    """From anything that `load_state_dict` takes. The heads are by default the file in the `lpips` package."""
    if heads is None:
        package = importlib.util.find_spec("lpips")
        if package is None or package.origin is None:
            raise ValueError("LPIPS needs the weights in its package: pip install --no-deps lpips")
        heads = Path(package.origin).parent / "weights" / "v0.1" / "vgg.pth"
    model = nnx.eval_shape(lambda: LPIPS(dtype=dtype, rngs=nnx.Rngs(0)))
    load_state_dict(model.features, vgg, prefix="features.")
    load_state_dict(model.heads, heads, rename=lambda name: name.removeprefix("lin").replace(".model.1", ""))
    return model
