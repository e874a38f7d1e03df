"""`from_torch`, `load`, `save` and the commands on autoencoders that have no family."""

import collections
import importlib.util
import json
import runpy
import shutil
import types

import diffusers
import numpy as np
import pytest
import torch
from flax import nnx
from torch import nn

import jaxvae
from jaxvae.checkpoints import CheckpointError, load_state_dict
from jaxvae.cli import main
from jaxvae.testing import assert_parity
from jaxvae.translation import TranslationError
from jaxvae.translation._results import moments, pixels
from jaxvae.video import read_video, write_video
from tests import reference
from tests.reference import assert_exact, random
from tests.translation.autoencoders import small_vq_model, torch_decode, torch_encode


class Framewise(nn.Module):
    """Its `decode` loops over frames, with a network that needs no loop unless `mixes`."""

    def __init__(self, mixes=False, size=1):
        super().__init__()
        self.size = size
        self.config = types.SimpleNamespace(scaling_factor=0.5, shift_factor=0.25)
        self.encoder = nn.Conv3d(3, 4, (1, 2, 2), (1, 2, 2))
        self.decoder = nn.ConvTranspose3d(2, 3, (1 + 2 * mixes, 2, 2), (1, 2, 2), (int(mixes), 0, 0))

    def encode(self, x):
        return self.encoder(x).chunk(2, 1)

    def decode(self, z):
        return torch.cat([self.decoder(z[:, :, i : i + self.size]) for i in range(0, z.shape[2], self.size)], 2)


@pytest.mark.slow
def test_the_network_inside_a_loop_is_taken_if_that_is_exact(tmp_path):
    module, mesh = Framewise(), reference.mesh(height=2)
    vae = jaxvae.from_torch(module, example=random(1, 3, 8, 12, 3), source=tmp_path / "vae.py", mesh=mesh)
    assert (vae.latent_channels, vae.space_ratio, vae.time_ratio, vae.streaming_refusal("decode")) == (2, 2, 1, None)
    assert vae.decoder.decoder.kernel[...].sharding.device_set == set(mesh.devices.flat)
    assert_parity(vae, module, random(1, 5, 6, 4, 3))
    z = random(1, 5, 3, 2, 2)
    assert_exact(vae.normalize(z), (z - 0.25) * 0.5)

    decoder = runpy.run_path(str(tmp_path / "vae.py"))["Decode"](nnx.Rngs(0))
    load_state_dict(decoder, {name: x for name, x in module.state_dict().items() if name.startswith("decoder")})
    assert_exact(decoder(z), torch_decode(module, z))
    with pytest.raises(ValueError, match="of your own"):
        jaxvae.save(vae, tmp_path / "saved")


def test_a_loop_that_changes_the_result_is_kept_and_fixes_the_length():
    module, z = Framewise(mixes=True), random(1, 3, 3, 2, 2)
    with pytest.warns(UserWarning, match="fixes time at 3"):
        vae = jaxvae.from_torch(module, example=random(1, 3, 8, 12, 3), dtype="bfloat16")
    assert vae.decode(z).dtype == "bfloat16"
    assert_exact(np.float32(vae.decode(z)), torch_decode(module, z), 2e-2)
    with pytest.raises(ValueError, match="time = 3"):
        vae.decode(random(1, 4, 3, 2, 2))


@pytest.mark.slow
def test_a_loop_that_the_example_does_not_enter_is_left_out_only_if_that_is_exact():
    class ShortCut(Framewise):
        def decode(self, z):
            return self.decoder(z) if z.shape[2] <= self.size else super().decode(z)

    example, z = random(1, 3, 8, 12, 3), random(1, 20, 3, 2, 2)
    module = ShortCut(size=8)
    assert_exact(jaxvae.from_torch(module, example=example).decode(z), torch_decode(module, z))
    with pytest.warns(UserWarning, match="limits time to 8"):
        vae = jaxvae.from_torch(ShortCut(mixes=True, size=8), example=example)
    with pytest.raises(ValueError, match="time = "):
        vae.decode(z)


def test_what_is_no_autoencoder_is_refused():
    with pytest.raises(TranslationError, match=r"methods encode and decode.*jaxvae\.translate"):
        jaxvae.from_torch(nn.Conv2d(3, 3, 1))
    with pytest.raises(TranslationError, match="comes back as"):
        jaxvae.from_torch(Framewise(), example=random(1, 3, 9, 12, 3))


class AutoencoderKL(nn.Module):
    """It has the name of one of diffusers' classes, as Stable Diffusion's original has, and names its results."""

    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Conv2d(3, 4, 1), nn.Conv2d(2, 3, 1)

    def encode(self, x):
        mean, logvar = self.encoder(x).chunk(2, 1)
        return {"log_var": logvar, "mu": mean}

    def decode(self, z):
        return {"sample": self.decoder(z)}


def test_a_class_that_only_has_a_familys_name_is_translated():
    module, x = AutoencoderKL(), random(2, 3, 5, 3)
    vae = jaxvae.from_torch(module, example=random(1, 4, 6, 3))
    assert_exact(vae.encode(x).mean, reference.from_torch(module.encode(reference.to_torch(x))["mu"]))
    assert_parity(vae, module, x)


MEAN, LOGVAR, LOSS = torch.zeros(1, 2, 3, 3), torch.ones(1, 2, 3, 3), torch.tensor(0.5)


def test_an_encoders_results_are_read_by_name_or_as_a_pair():
    named = {"loss": LOSS, "logvar": LOGVAR, "z": MEAN + 2, "mu": MEAN}
    for result in (
        (MEAN, LOGVAR),
        named,
        types.SimpleNamespace(**named),
        collections.namedtuple("Result", named)(**named),
    ):
        assert torch.equal(moments(result), torch.cat([MEAN, LOGVAR], 1))
    for result in ((MEAN, LOSS, None), {"z": MEAN, "indices": LOGVAR.long()}):
        assert moments(result) is MEAN
    for result in ({"mean": MEAN, "std": LOGVAR}, (MEAN, LOGVAR, MEAN)):
        with pytest.raises(TranslationError, match="have the same shape"):
            moments(result)
    for read in (moments, pixels):
        with pytest.raises(TranslationError, match="gives a NoneType"):
            read(None)


class BareNetworks(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.encoder, self.between, self.decoder = nn.Conv2d(3, 4, 1), between, nn.Conv2d(2, 3, 1)

    def forward(self, x):
        mean, logvar = self.between(self.encoder(x)).chunk(2, 1)
        return self.decoder(mean + torch.randn_like(mean) * (logvar / 2).exp()), mean


def test_what_forward_does_between_bare_networks_is_not_dropped():
    example = random(1, 4, 6, 3)
    assert jaxvae.from_torch(BareNetworks(nn.Identity()), example=example).latent_channels == 2
    for between in (nn.Conv2d(4, 4, 1), torch.round):
        with pytest.raises(TranslationError, match="Give it the methods encode and decode"):
            jaxvae.from_torch(BareNetworks(between), example=example)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A pipeline's folder, with code in it that must not run."""
    folder = tmp_path_factory.mktemp("pipeline")
    small_vq_model().save_pretrained(folder / "vae")
    (folder / "vae" / "modeling.py").write_text("raise SystemExit")
    return with_config(folder, auto_map={"AutoModel": "modeling.VQModel"})


def with_config(folder, **fields):
    path = folder / "vae" / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    return folder


@pytest.mark.filterwarnings("ignore:.*ignores the config's auto_map")
class TestAFolder:
    def test_it_loads_and_is_saved_for_diffusers(self, folder, tmp_path):
        module, vae, x = small_vq_model(), jaxvae.load(folder), random(2, 3, 5, 3)
        z = torch_encode(module, x)
        assert_exact(vae.decode(z), torch_decode(module, z))
        assert_exact(vae.normalize(z), 0.3 * z)

        vae.decoder.decoder.conv_out.bias[...] += 1
        module.decoder.conv_out.bias.data += 1
        jaxvae.save(vae, tmp_path)
        jaxvae.save(vae, tmp_path, overwrite=True)
        saved = diffusers.VQModel.from_pretrained(tmp_path)
        assert saved.config.scaling_factor == 0.3
        assert all(torch.equal(x, saved.state_dict()[name]) for name, x in module.state_dict().items())

        vae.decoder.decoder.conv_out = jaxvae.nn.Conv(4, 3, (3, 3), padding_mode="circular", rngs=nnx.Rngs(0))
        with pytest.raises(ValueError, match=r"was changed.*conv_out"):
            jaxvae.save(vae, tmp_path, overwrite=True)

    @pytest.mark.slow
    def test_a_command_takes_it(self, folder, tmp_path):
        write_video(tmp_path / "in.png", random(1, 6, 10, 3))
        arguments = [str(tmp_path / "in.png"), str(tmp_path / "out.png"), "--model", str(folder), "--dtype", "float32"]
        assert main(["roundtrip", *arguments, "--mesh", "height=2"]) == 0
        module, x = small_vq_model(), read_video(tmp_path / "in.png")[0]
        expected = np.clip(torch_decode(module, torch_encode(module, x)), -1, 1)
        assert np.abs(read_video(tmp_path / "out.png")[0] - expected).max() < 1 / 127

    @pytest.mark.slow
    def test_convert_takes_it(self, folder, tmp_path):
        assert main(["convert", str(folder), str(tmp_path / "out")]) == 0
        saved = diffusers.VQModel.from_pretrained(tmp_path / "out").state_dict()
        assert all(torch.equal(x, saved[name]) for name, x in small_vq_model().state_dict().items())

    def test_without_pytorch_the_error_says_what_to_install(self, folder, monkeypatch):
        monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
        with pytest.raises(CheckpointError, match=r"VQModel has no family.*pip install torch diffusers"):
            jaxvae.load(folder)

    @pytest.mark.parametrize(
        ("fields", "message"),
        [
            ({"_class_name": "MyVAE"}, "has no such autoencoder"),
            ({"_class_name": "modeling.VQModel"}, "not a supported VAE"),
            ({"block_out_channels": [10**6]}, "missing, unused or misshapen"),
            ({"block_out_channels": "wide"}, "can be built from the config"),
        ],
    )
    def test_a_bad_config_is_refused(self, folder, tmp_path, fields, message):
        with pytest.raises(CheckpointError, match=message):
            jaxvae.load(with_config(shutil.copytree(folder, tmp_path / "copy"), **fields))


@pytest.mark.slow
def test_a_change_to_a_live_module_carries_over_and_is_not_lost_by_saving(tmp_path):
    module, z = small_vq_model(), random(1, 3, 5, 3)
    module.decoder.conv_out.padding_mode, module.config.scaling_factor = "circular", 2.0
    vae = jaxvae.from_torch(module)
    assert_exact(vae.decode(z), torch_decode(module, z))
    assert_exact(vae.normalize(z), 2 * z)
    with pytest.raises(ValueError, match="as their configs build them"):
        jaxvae.save(vae, tmp_path)


def test_flaxs_layers_do_not_overflow_in_float16():
    decoder = nn.Sequential(nn.Conv2d(2, 3, 3, padding=1), nn.BatchNorm2d(3)).eval()
    decoder[0].weight.data *= 1e5
    decoder[1].running_var *= 1e10
    module, z = nn.ModuleDict({"encoder": nn.Conv2d(3, 2, 1), "decoder": decoder}).eval(), 8 * random(1, 4, 6, 2)
    expected = jaxvae.from_torch(module).decode(z)
    assert_exact(np.float32(jaxvae.from_torch(module, dtype="float16").decode(z)), expected, 2e-3)


def test_a_weight_beyond_float16_is_refused():
    module = nn.ModuleDict({"encoder": nn.Conv2d(3, 2, 1), "decoder": nn.Conv2d(2, 3, 1)})
    module.decoder.bias.data[0] = 1e5
    with pytest.raises(ValueError, match=r"decoder\.bias is beyond float16"):
        jaxvae.from_torch(module, dtype="float16")
