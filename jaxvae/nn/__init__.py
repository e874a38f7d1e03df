"""Flax layers that give the same result on one device or any mesh, whole or chunk by chunk."""

from jaxvae.nn._attention import Attention
from jaxvae.nn._chain import Chain, Residual
from jaxvae.nn._conv import CausalConv, Conv
from jaxvae.nn._norm import GroupNorm, RMSNorm
from jaxvae.nn._pad import Pad
from jaxvae.nn._pool import AvgPool, MaxPool
from jaxvae.nn._resize import Resize
from jaxvae.nn._shuffle import PixelShuffle, PixelUnshuffle
from jaxvae.nn._transpose import ConvTranspose
from jaxvae.nn.layer import Layer, Step
from jaxvae.nn.resample import Upsample

__all__ = [
    "Attention",
    "AvgPool",
    "CausalConv",
    "Chain",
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
    "Upsample",
]
