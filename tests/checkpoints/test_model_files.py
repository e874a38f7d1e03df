"""Which files belong to a model."""

from safetensors.numpy import save_file

from jaxvae.checkpoints import model_files
from tests.checkpoints.layouts import narrow_weights, write_folder, write_shards


def test_a_pipeline_has_all_its_configs_and_weights_but_not_the_users_files(tmp_path):
    write_shards(write_folder(tmp_path / "vae", name=None), narrow_weights("wan2.1"))
    (tmp_path / "unet").mkdir()
    for name in ("model_index.json", "unet/config.json", "unet/diffusion_pytorch_model.fp16.bin"):
        (tmp_path / name).write_text("{}")
    expected = sorted(path for path in tmp_path.rglob("*") if path.is_file())
    (tmp_path / "clip.safetensors").write_text("latents")
    assert model_files(tmp_path) == expected


def test_a_lone_file_and_the_config_given_for_it(tmp_path):
    save_file(narrow_weights("wan2.1"), tmp_path / "a.sft")
    for name in ("b.json", "other.sft"):
        (tmp_path / name).write_text("{}")
    assert model_files(tmp_path / "a.sft", config=tmp_path / "b.json") == [tmp_path / "a.sft", tmp_path / "b.json"]
