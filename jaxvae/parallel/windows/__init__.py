"""Runs sliding windows over a sharded video, where each device needs a halo of its neighbours' rows."""

from jaxvae.parallel.windows._blocks import centre as centre
from jaxvae.parallel.windows._blocks import delay as delay
from jaxvae.parallel.windows._blocks import held_frames as held_frames
from jaxvae.parallel.windows._blocks import map_windows as map_windows
from jaxvae.parallel.windows._blocks import pad_to_blocks as pad_to_blocks
from jaxvae.parallel.windows._blocks import per_device as per_device
from jaxvae.parallel.windows._blocks import slide as slide
from jaxvae.parallel.windows._blocks import strip_padding as strip_padding
from jaxvae.parallel.windows._blocks import take as take
from jaxvae.parallel.windows._conv import convolve as convolve
from jaxvae.parallel.windows._neighbours import halo_exchange as halo_exchange
from jaxvae.parallel.windows._neighbours import pass_history as pass_history
from jaxvae.parallel.windows._window import PADDING_MODES as PADDING_MODES
from jaxvae.parallel.windows._window import Window as Window
