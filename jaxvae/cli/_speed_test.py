"""Times a decode of Wan 2.1 on each back end, for `jaxvae doctor --speed`."""

import math
import statistics
import timeit
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx

from jaxvae.compilation.target import Target
from jaxvae.families.wan import WAN_2_1
from jaxvae.models import VAE, build

_CONFIG = {"_class_name": WAN_2_1.class_name}
"""The defaults of this class are Wan 2.1's published config."""
_SIZE, _CPU_SIZE = (17, 480, 832), (5, 32, 48)
_WARM_CALLS = 5


class BackEndTime(NamedTuple):
    """What one back end took. `difference` is from the last back end's result, as a share of that result's norm."""

    back_end: str
    work: str
    first_seconds: float
    seconds: float
    difference: float

    def __str__(self) -> str:
        return (
            f"{self.back_end:11}{self.seconds:.4f} s warm, {self.first_seconds:.1f} s for the first call, "
            f"difference {self.difference:.1e}"
        )


def time_back_ends(names: Sequence[str], target: Target) -> list[BackEndTime]:
    """Decodes one clip with each of the named back ends, in the device's fastest dtype."""
    vae, size = _random_model(target.fast_dtype), _CPU_SIZE if target.platform == "cpu" else _SIZE
    work = f"Wan 2.1 decode of {'x'.join(map(str, size))} in {target.fast_dtype}"
    z = jax.device_put(np.random.default_rng(0).standard_normal(vae.latent_shape((1, *size, 3)), np.float32))

    def measure(name: str) -> tuple[list[float], np.ndarray]:
        def decode() -> jax.Array:
            return vae.decode(z, implementation=name).block_until_ready()

        return timeit.repeat(decode, number=1, repeat=1 + _WARM_CALLS), np.asarray(decode(), np.float32)

    runs = {name: measure(name) for name in names}
    expected = runs[names[-1]][1]
    return [
        BackEndTime(
            name, work, first, statistics.median(warm), float(np.linalg.norm(y - expected) / np.linalg.norm(expected))
        )
        for name, ((first, *warm), y) in runs.items()
    ]


def _random_model(dtype: str) -> VAE:
    """NumPy draws the weights, which spares compiling an initialiser for each shape."""
    generator = np.random.default_rng(0)

    def draw(weight: jax.ShapeDtypeStruct) -> jax.Array:
        noise = generator.standard_normal(weight.shape, np.float32)
        values = noise / math.sqrt(math.prod(weight.shape[:-1])) if weight.ndim > 1 else 1 + 0.1 * noise
        return jax.device_put(values.astype(weight.dtype))

    return jax.tree.map(draw, nnx.eval_shape(lambda: build(_CONFIG, dtype=dtype, rngs=nnx.Rngs(0))))
