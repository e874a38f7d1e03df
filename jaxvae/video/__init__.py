"""Reads and writes video files, pictures, folders of frames and latent files, a few frames at a time."""

from jaxvae.video._clip import Clip
from jaxvae.video._clip import as_rate as as_rate
from jaxvae.video._dataset import LatentDataset
from jaxvae.video._fingerprints import are_other_encoders as are_other_encoders
from jaxvae.video._fingerprints import fingerprint as fingerprint
from jaxvae.video._foreign_latents import ForeignLatents as ForeignLatents
from jaxvae.video._foreign_latents import is_latent_file as is_latent_file
from jaxvae.video._foreign_latents import is_preview as is_preview
from jaxvae.video._header import ORIGIN_KEY as ORIGIN_KEY
from jaxvae.video._header import LatentHeader as LatentHeader
from jaxvae.video._latent_formats import LatentFormat as LatentFormat
from jaxvae.video._latent_formats import LatentWriter as LatentWriter
from jaxvae.video._latent_formats import format_for as format_for
from jaxvae.video._latent_formats import interop_of as interop_of
from jaxvae.video._latents import LatentReader, write_latents
from jaxvae.video._latents import check_round_trips as check_round_trips
from jaxvae.video._latents import frame_axes as frame_axes
from jaxvae.video._latents import latent_shape as latent_shape
from jaxvae.video._latents import padded_shape as padded_shape
from jaxvae.video._latents import sample_latents as sample_latents
from jaxvae.video._paths import OverwriteGuard as OverwriteGuard
from jaxvae.video._paths import check_not_an_input as check_not_an_input
from jaxvae.video._paths import check_output as check_output
from jaxvae.video._read import Excerpt as Excerpt
from jaxvae.video._read import MediaSource as MediaSource
from jaxvae.video._read import VideoReader, read_video
from jaxvae.video._read import check_selection as check_selection
from jaxvae.video._read import open_source as open_source
from jaxvae.video._sinks import check_target as check_target
from jaxvae.video._sinks import holds_rate as holds_rate
from jaxvae.video._sinks import to_uint8 as to_uint8
from jaxvae.video._threads import bounded_map as bounded_map
from jaxvae.video._threads import in_background as in_background
from jaxvae.video._threads import prefetch as prefetch
from jaxvae.video._threads import thread_pool as thread_pool
from jaxvae.video._write import video_writer, write_video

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
