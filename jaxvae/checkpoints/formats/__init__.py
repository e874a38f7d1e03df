"""Files of tensors: safetensors, and whatever `torch.save` writes. None needs PyTorch, and none runs code."""

from jaxvae.checkpoints.formats._files import parse_json, read_json, read_shards, read_weights
from jaxvae.checkpoints.formats._tensor import FLOAT_DTYPES, INTEGER_DTYPES, Contents, LazyTensor, Tensors

__all__ = [
    "FLOAT_DTYPES",
    "INTEGER_DTYPES",
    "Contents",
    "LazyTensor",
    "Tensors",
    "parse_json",
    "read_json",
    "read_shards",
    "read_weights",
]
