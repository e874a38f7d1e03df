"""Translates PyTorch modules to Flax source. Only translating needs PyTorch, and the result does not."""

from jaxvae.translation._errors import TranslationError
from jaxvae.translation._load import from_torch, load
from jaxvae.translation._load import load_later as load_later
from jaxvae.translation._operations import elementwise, in_torch_layout
from jaxvae.translation._translate import source_of, translate

__all__ = ["TranslationError", "elementwise", "from_torch", "in_torch_layout", "load", "source_of", "translate"]
