"""A family is one module and one line, and nothing outside its home names it."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

import jaxvae
import jaxvae.cli
import jaxvae.video
from jaxvae.checkpoints import state_dict
from jaxvae.families import registry
from tests import reference


@pytest.fixture
def authors_model(tmp_path, monkeypatch):
    """The toy in PyTorch, saved in `tmp_path` as one file for each half."""
    monkeypatch.setattr(registry, "MODULES", (*registry.MODULES, "tests.checkpoints.toy_family"))
    torch.manual_seed(0)
    encoder, decoder = torch.nn.Sequential(), torch.nn.Sequential()
    encoder.squeeze = torch.nn.Conv2d(3, 2, 2, 2)
    decoder.up, decoder.grow = torch.nn.Upsample(scale_factor=2), torch.nn.Conv2d(2, 3, 3, padding=1)
    decoder.clamp = torch.nn.Tanh()
    decoder.register_buffer("steps", torch.tensor(7))
    torch.save(encoder.state_dict(), tmp_path / "toy_encoder.pth")
    torch.save(decoder.state_dict(), tmp_path / "toy_decoder.pth")
    return encoder, decoder


def test_the_command_line_runs_it_from_the_authors_files(tmp_path, authors_model):
    encoder, decoder = authors_model
    jaxvae.video.write_video(tmp_path / "in.png", reference.random(1, 6, 10, 3))
    assert jaxvae.cli.main(["roundtrip", f"{tmp_path}/in.png", f"{tmp_path}/out.png", "--model", str(tmp_path)]) == 0
    before, after = (jaxvae.video.read_video(tmp_path / name)[0] for name in ("in.png", "out.png"))
    expected = reference.from_torch(decoder(encoder(reference.to_torch(before))))
    np.testing.assert_allclose(after, expected, atol=1.01 / 255)


def test_its_decoder_loads_alone_and_is_saved_with_its_counter(tmp_path, authors_model):
    jaxvae.save(jaxvae.load(tmp_path / "toy_decoder.pth"), tmp_path / "saved")
    vae, z = jaxvae.load(tmp_path / "saved"), reference.random(2, 3, 5, 2)
    assert (vae.family, vae.encoder, vae.config.scaling_factor) == ("toy", None, 0.5)
    np.testing.assert_array_equal(state_dict(vae)["decoder.steps"], np.int64(7), strict=True)
    reference.assert_exact(vae.decode(z), reference.from_torch(authors_model[1](reference.to_torch(z))))
    with pytest.raises(ValueError, match="encoder"):
        vae.encode(reference.random(1, 2, 2, 3))


def test_no_code_outside_the_families_names_one():
    families = registry.families().values()
    names = [name for family in families for name in (family.name, family.class_name, *family.releases)]
    pattern = re.compile("|".join(f"""["']{re.escape(name)}["']""" for name in names))
    root = Path(jaxvae.__file__).parent
    outside = [path for path in root.rglob("*.py") if not path.is_relative_to(root / "families")]
    assert [path.name for path in outside if pattern.search(path.read_text())] == []
