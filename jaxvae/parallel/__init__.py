"""Everything that names a mesh axis. A function is of one of three kinds, which its docstring states.

- Global: takes whole arrays and a mesh.
- Per device: takes one device's block, inside the caller's `jax.shard_map`.
- Per process: takes host data, outside `jit`.
"""

from jaxvae.parallel._all_to_all import all_to_all
from jaxvae.parallel._heads import head_parallel_attention
from jaxvae.parallel._loader import sequence_parallel_loader
from jaxvae.parallel._neighbours import halo_exchange, pass_history
from jaxvae.parallel._padded import padded_gather, padded_split, padded_swap
from jaxvae.parallel._processes import process_group
from jaxvae.parallel._ragged import process_ragged_gather, ragged_gather
from jaxvae.parallel._scatter import even_sizes, gather, scatter
from jaxvae.parallel._shard import shard, unsplit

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
