"""Video files, pictures, folders of frames and latent files, streamed from and to disk."""

from jaxvae.video._claims import Claim as Claim
from jaxvae.video._clip import Clip
from jaxvae.video._dataset import LatentDataset
from jaxvae.video._fingerprints import are_other_encoders as are_other_encoders
from jaxvae.video._fingerprints import fingerprint as fingerprint
from jaxvae.video._header import MARK_KEY as MARK_KEY
from jaxvae.video._header import LatentHeader as LatentHeader
from jaxvae.video._latents import LatentReader, write_latents
from jaxvae.video._latents import frame_axes as frame_axes
from jaxvae.video._latents import latent_shape as latent_shape
from jaxvae.video._paths import check_output as check_output
from jaxvae.video._paths import check_spares as check_spares
from jaxvae.video._read import VideoReader, read_video
from jaxvae.video._sinks import check_target as check_target
from jaxvae.video._sinks import holds_rate as holds_rate
from jaxvae.video._sinks import to_uint8 as to_uint8
from jaxvae.video._threads import ahead as ahead
from jaxvae.video._threads import behind as behind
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
