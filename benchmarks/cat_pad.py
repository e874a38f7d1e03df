"""Times the causal cat+pad on each GPU back end, against the card's copy rate.

python -m benchmarks.cat_pad
"""

import functools
import statistics
from collections.abc import Callable
from typing import Any

import jax

from benchmarks.kernel_times import kernel_times
from jaxvae.kernels.cat_pad import causal_cat_pad


def bytes_per_second(fn: Callable[..., jax.Array], *arrays: Any) -> float:
    """Bytes read and written, over the time that the device spends in kernels."""
    moved = sum(x.nbytes for x in arrays) + fn(*arrays).block_until_ready().nbytes
    runs = [kernel_times(lambda: [fn(*arrays) for _ in range(10)]) for _ in range(3)]
    return 10 * moved / statistics.median(sum(seconds for _, _, seconds in run) for run in runs)


def main() -> None:
    frames = jax.random.normal(jax.random.key(0), (1, 6, 480, 832, 96), "bfloat16")
    copy = bytes_per_second(jax.jit(jax.numpy.copy), frames)
    print(f"{'copy':12} {copy / 1e12:.2f} TB/s")
    for name in ("mosaic_gpu", "triton", "xla"):
        op = jax.jit(functools.partial(causal_cat_pad, padding=(2, 1, 1), implementation=name))
        try:
            rate = bytes_per_second(op, frames[:, 2:], frames[:, :2])
        except ValueError as reason:
            print(f"{name:12} {reason}")
        else:
            print(f"{name:12} {rate / 1e12:.2f} TB/s, {rate / copy:.0%} of a copy")


if __name__ == "__main__":
    main()
