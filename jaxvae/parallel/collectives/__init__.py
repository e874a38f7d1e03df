"""Moves whole blocks between devices, and host data between processes."""

from jaxvae.parallel.collectives._attention import frame_attention as frame_attention
from jaxvae.parallel.collectives._attention import splitting_tokens as splitting_tokens
from jaxvae.parallel.collectives._attention import token_attention as token_attention
from jaxvae.parallel.collectives._heads import head_parallel_attention as head_parallel_attention
from jaxvae.parallel.collectives._loader import sequence_parallel_loader as sequence_parallel_loader
from jaxvae.parallel.collectives._padded import padded_gather as padded_gather
from jaxvae.parallel.collectives._padded import padded_split as padded_split
from jaxvae.parallel.collectives._padded import padded_swap as padded_swap
from jaxvae.parallel.collectives._per_device import all_to_all as all_to_all
from jaxvae.parallel.collectives._per_device import even_sizes as even_sizes
from jaxvae.parallel.collectives._per_device import gather as gather
from jaxvae.parallel.collectives._per_device import scatter as scatter
from jaxvae.parallel.collectives._processes import process_group as process_group
from jaxvae.parallel.collectives._ragged import process_ragged_gather as process_ragged_gather
from jaxvae.parallel.collectives._ragged import ragged_gather as ragged_gather
