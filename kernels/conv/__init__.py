"""The convolution, with the work around it that a back end may fuse. Users reach it through `jaxvae.nn`."""

from jaxvae.kernels.conv.back_end import BackEnd, Choice
from jaxvae.kernels.conv.table import back_end_for, choose

__all__ = ["BackEnd", "Choice", "back_end_for", "choose"]
