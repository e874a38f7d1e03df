"""Windows and halos: operations on a split video in which a device needs a few of its neighbours' rows."""

from jaxvae.parallel.windows._blocks import centre, map_windows, pad_to_blocks, per_device, strip_padding, take
from jaxvae.parallel.windows._conv import convolve
from jaxvae.parallel.windows._delay import delay, held_frames
from jaxvae.parallel.windows._neighbours import halo_exchange, pass_history
from jaxvae.parallel.windows._slide import slide
from jaxvae.parallel.windows._window import PADDING_MODES, Window

__all__ = [
    "PADDING_MODES",
    "Window",
    "centre",
    "convolve",
    "delay",
    "halo_exchange",
    "held_frames",
    "map_windows",
    "pad_to_blocks",
    "pass_history",
    "per_device",
    "slide",
    "strip_padding",
    "take",
]
