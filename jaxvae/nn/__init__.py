"""Flax layers that give the same result on one device or any mesh, whole or chunk by chunk."""

from jaxvae.nn._adapter import Adapter as Adapter
from jaxvae.nn._adapter import LayerLike as LayerLike
from jaxvae.nn._attention import Attention
from jaxvae.nn._block import Block
from jaxvae.nn._chain import Chain, Residual
from jaxvae.nn._check import CheckSize, at_least
from jaxvae.nn._conv import CausalConv, Conv
from jaxvae.nn._feed_forward import SwiGLU, swiglu_with
from jaxvae.nn._fold import AverageChannels as AverageChannels
from jaxvae.nn._fold import Fold as Fold
from jaxvae.nn._fold import Patchify as Patchify
from jaxvae.nn._fold import PixelShuffle, PixelUnshuffle
from jaxvae.nn._fold import RepeatChannels as RepeatChannels
from jaxvae.nn._fold import TileChannels as TileChannels
from jaxvae.nn._fold import Unfold as Unfold
from jaxvae.nn._fold import first_frame_only as first_frame_only
from jaxvae.nn._fold import fold as fold
from jaxvae.nn._fold import unfold as unfold
from jaxvae.nn._functions import attend, convolve, resize, rms_norm_with, rotary_attention
from jaxvae.nn._layer import Activations as Activations
from jaxvae.nn._layer import Epilogue as Epilogue
from jaxvae.nn._layer import Layer, Step
from jaxvae.nn._layer import NewVideo as NewVideo
from jaxvae.nn._layer import State as State
from jaxvae.nn._layer import TooFewFrames as TooFewFrames
from jaxvae.nn._layer import Video as Video
from jaxvae.nn._layer import is_plain_layer as is_plain_layer
from jaxvae.nn._modulation import ModulatedRMSNorm as ModulatedRMSNorm
from jaxvae.nn._modulation import SpatialNorm as SpatialNorm
from jaxvae.nn._norm import GroupNorm, RMSNorm
from jaxvae.nn._pad import Pad
from jaxvae.nn._pad import drop_frames as drop_frames
from jaxvae.nn._pool import AvgPool, MaxPool
from jaxvae.nn._quantize import VectorQuantizer, nearest_code
from jaxvae.nn._resize import AverageFrames as AverageFrames
from jaxvae.nn._resize import RepeatFrames as RepeatFrames
from jaxvae.nn._resize import Resize, Upsample
from jaxvae.nn._temporal import TemporalAttention, TemporalConv
from jaxvae.nn._transpose import ConvTranspose

__all__ = [
    "Attention",
    "AvgPool",
    "Block",
    "CausalConv",
    "Chain",
    "CheckSize",
    "Conv",
    "ConvTranspose",
    "GroupNorm",
    "Layer",
    "MaxPool",
    "Pad",
    "PixelShuffle",
    "PixelUnshuffle",
    "RMSNorm",
    "Residual",
    "Resize",
    "Step",
    "SwiGLU",
    "TemporalAttention",
    "TemporalConv",
    "Upsample",
    "VectorQuantizer",
    "at_least",
    "attend",
    "convolve",
    "nearest_code",
    "resize",
    "rms_norm_with",
    "rotary_attention",
    "swiglu_with",
]
