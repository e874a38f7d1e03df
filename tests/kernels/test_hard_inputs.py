"""Where Winograd's float16 could be worse than bfloat16: a few large channels, and a picture that does not move."""

import numpy as np
import pytest

import jaxvae
from tests import reference
from tests.kernels.test_whole_models import applicable_back_ends, awkward_input, in_diffusers, ours
from tests.reference import relative_error

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("name", ["wan2.1", "wan2.2"])]


def enlarge_channels(model, kind):
    """Every fiftieth result of each convolution or norm. As in trained networks, they are the same in all layers."""
    for name, tensor in model.decoder.state_dict().items():
        if name.endswith("gamma") == (kind == "norms") and len(tensor) >= 50 and "to_qkv" not in name:
            tensor[::50] *= 30
    model.decoder.conv_out.weight.mul_(0.02 if kind == "norms" else 0.5)  # to stay clear of the clamp


@pytest.mark.parametrize("kind", ["convolutions", "norms"])
def test_error_is_no_larger_than_diffusers_when_a_few_channels_are_thirty_times_larger(name, kind):
    default, *_ = applicable_back_ends()
    model = reference.torch_model(reference.config(name, published=True))
    enlarge_channels(model, kind)
    vae = jaxvae.from_torch(model, dtype="bfloat16")
    z = awkward_input(vae, "decode")
    truth, theirs = in_diffusers(model, "decode", z)
    assert relative_error(ours(vae, "decode", z, default), truth) <= relative_error(theirs, reference.unclamped(truth))


def flicker(video, truth):
    """How much the error changes from frame to frame. Random weights make the float32 video move of itself."""
    return np.sqrt(np.square(np.diff(video - truth, axis=1)).mean())


def test_a_still_picture_flickers_no_more_than_in_diffusers(name):
    """Winograd rounds each frame of a tile in its own way, even where all are the same."""
    default, *_ = applicable_back_ends()
    model = reference.torch_model(reference.config(name, published=True))
    vae = jaxvae.from_torch(model, dtype="bfloat16")
    clip = awkward_input(vae, "encode")
    still = np.repeat(clip[:, :1], clip.shape[1], 1)
    exact, rounded = in_diffusers(model, "encode", still)
    truth, theirs = in_diffusers(model, "decode", exact)[0], in_diffusers(model, "decode", rounded)[1]
    video = ours(vae, "decode", ours(vae, "encode", still, default), default)
    assert flicker(video, truth) <= flicker(theirs, reference.unclamped(truth))
