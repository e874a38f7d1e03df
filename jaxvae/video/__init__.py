"""Video files, images, folders of frames and latent files, streamed from and to disk."""

from jaxvae.video._clip import Clip
from jaxvae.video._latents import LatentReader
from jaxvae.video._read import VideoReader, read_video
from jaxvae.video._write import video_writer, write_video

__all__ = ["Clip", "LatentReader", "VideoReader", "read_video", "video_writer", "write_video"]
