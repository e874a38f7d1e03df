"""The table of operations. Each module here adds the rules for one kind."""

from jaxvae.translation._operations import _arithmetic, _attention, _indexing, _layers, _windows
from jaxvae.translation._operations._arithmetic import BUT_ZEROS, elementwise
from jaxvae.translation._operations._indexing import in_torch_layout
from jaxvae.translation._operations._layers import conv_call
from jaxvae.translation._operations._table import OPERATIONS, Arguments, Rule

__all__ = [
    "BUT_ZEROS",
    "OPERATIONS",
    "Arguments",
    "Rule",
    "_arithmetic",
    "_attention",
    "_indexing",
    "_layers",
    "_windows",
    "conv_call",
    "elementwise",
    "in_torch_layout",
]
