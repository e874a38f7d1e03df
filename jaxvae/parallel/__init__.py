"""Splits work over a mesh of devices. Each function is of one of three kinds, which its docstring states.

- Global: takes whole arrays and a mesh.
- Per device: takes one device's block, inside the caller's `jax.shard_map`.
- Per process: takes host data, outside `jit`.
"""

from jaxvae.parallel.collectives import (
    all_to_all,
    even_sizes,
    gather,
    head_parallel_attention,
    padded_gather,
    padded_split,
    padded_swap,
    process_group,
    process_ragged_gather,
    ragged_gather,
    scatter,
    sequence_parallel_loader,
)
from jaxvae.parallel.mesh import shard, unsplit
from jaxvae.parallel.windows import halo_exchange, pass_history

__all__ = [
    "all_to_all",
    "even_sizes",
    "gather",
    "halo_exchange",
    "head_parallel_attention",
    "padded_gather",
    "padded_split",
    "padded_swap",
    "pass_history",
    "process_group",
    "process_ragged_gather",
    "ragged_gather",
    "scatter",
    "sequence_parallel_loader",
    "shard",
    "unsplit",
]
