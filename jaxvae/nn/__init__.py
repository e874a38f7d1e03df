"""Flax layers that give the same result on one device or any mesh, whole or chunk by chunk."""

from jaxvae.nn._attention import Attention
from jaxvae.nn._chain import Chain, Residual
from jaxvae.nn._conv import CausalConv, Conv
from jaxvae.nn._norm import GroupNorm, RMSNorm
from jaxvae.nn.layer import Layer, Step
from jaxvae.nn.resample import Pad, Upsample

__all__ = [
    "Attention",
    "CausalConv",
    "Chain",
    "Conv",
    "GroupNorm",
    "Layer",
    "Pad",
    "RMSNorm",
    "Residual",
    "Step",
    "Upsample",
]
