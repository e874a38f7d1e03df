"""Measures how well pictures are reconstructed. Each metric is differentiable, and runs on any device or mesh."""

from jaxvae.metrics._frames import map_frames as map_frames
from jaxvae.metrics._lpips import LPIPS
from jaxvae.metrics._lpips import SMALLEST_SIDE as SMALLEST_SIDE
from jaxvae.metrics._lpips import VGG as VGG
from jaxvae.metrics._pixels import psnr, ssim
from jaxvae.metrics._scores import ClipScorer as ClipScorer
from jaxvae.metrics._scores import Scores as Scores
from jaxvae.metrics._scores import flattened as flattened
from jaxvae.metrics._scores import mean_scores as mean_scores

__all__ = ["LPIPS", "psnr", "ssim"]
