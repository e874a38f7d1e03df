"""Video files, pictures, folders of frames and latent files, streamed from and to disk."""

from jaxvae.video._clip import Clip
from jaxvae.video._dataset import LatentDataset
from jaxvae.video._read import VideoReader, read_video
from jaxvae.video._write import video_writer, write_video
from jaxvae.video.latents import LatentReader, write_latents

__all__ = [
    "Clip",
    "LatentDataset",
    "LatentReader",
    "VideoReader",
    "read_video",
    "video_writer",
    "write_latents",
    "write_video",
]
