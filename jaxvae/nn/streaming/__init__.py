"""Streams a model that has only an ordinary `__call__`.

The model's Python runs once for each chunk, and an interceptor turns each `layer(x)` in it into `layer.advance`, with a
state for each call. That is exact if the code between the layers treats frames independently. To prove so, the model
is first traced on long clips of several lengths, with placeholders for its layers: axes whose sizes differ between the
traces hold the frames, and every operation must carry them through untouched. Each chunk's own trace must then match.
"""

from jaxvae.nn.streaming._advance import advance, check_streamable
from jaxvae.nn.streaming._state import Frames, StreamKind, StreamState, check_open, join_frames, resume
from jaxvae.nn.streaming._stream import stream

__all__ = [
    "Frames",
    "StreamKind",
    "StreamState",
    "advance",
    "check_open",
    "check_streamable",
    "join_frames",
    "resume",
    "stream",
]
