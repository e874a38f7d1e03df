"""Collectives: whole blocks that move between devices, and host data that moves between processes."""

from jaxvae.parallel.collectives._all_to_all import all_to_all
from jaxvae.parallel.collectives._attention import frame_attention
from jaxvae.parallel.collectives._heads import head_parallel_attention
from jaxvae.parallel.collectives._loader import sequence_parallel_loader
from jaxvae.parallel.collectives._padded import padded_gather, padded_split, padded_swap
from jaxvae.parallel.collectives._processes import process_group
from jaxvae.parallel.collectives._ragged import process_ragged_gather, ragged_gather
from jaxvae.parallel.collectives._scatter import even_sizes, gather, scatter
from jaxvae.parallel.collectives._tokens import splitting_tokens, token_attention

__all__ = [
    "all_to_all",
    "even_sizes",
    "frame_attention",
    "gather",
    "head_parallel_attention",
    "padded_gather",
    "padded_split",
    "padded_swap",
    "process_group",
    "process_ragged_gather",
    "ragged_gather",
    "scatter",
    "sequence_parallel_loader",
    "splitting_tokens",
    "token_attention",
]
