import pickle
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxvae.models import Posterior
from jaxvae.video import Clip, LatentDataset, LatentReader, write_latents
from tests.planning.models import abstract_model, random_model

MEAN, LOGVAR = np.random.default_rng(0).standard_normal((2, 1, 3, 2, 5, 4), np.float32)


@pytest.fixture(scope="module")
def vae():
    return abstract_model("wan2.1")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_posterior_comes_back_as_float32(tmp_path, vae, dtype):
    clip = Clip(7, 18, Fraction(16))
    write_latents(
        tmp_path / "a.safetensors", Posterior(MEAN, LOGVAR), vae, clip=clip, frames=8, caption="é\n", dtype=dtype
    )
    (example,) = LatentDataset(tmp_path)
    for name, values in {"mean": MEAN, "logvar": LOGVAR}.items():
        np.testing.assert_array_equal(example.pop(name), values[0].astype(jnp.dtype(dtype)).astype("f4"), strict=True)
    assert example == {"caption": "é\n", "source": "", "start": 0, "frames": 8, "height": 7, "width": 18, "rate": 16}
    assert LatentReader(tmp_path / "a.safetensors").header.metadata["jaxvae_latents_version"] == "2"


def test_bare_float32_latents_make_a_file_of_version_1(tmp_path, vae):
    write_latents(tmp_path / "a.safetensors", MEAN.astype(">f8"), vae, model="demo")
    header = LatentReader(tmp_path / "a.safetensors").header
    assert (header.metadata["jaxvae_latents_version"], header.frames, header.clip) == ("1", 9, Clip(8, 20))
    np.testing.assert_array_equal(load_file(tmp_path / "a.safetensors")["latents"], MEAN, strict=True)
    assert (LatentDataset(tmp_path)[0]["logvar"] == -30).all()


def test_tensors_are_found_in_any_order(tmp_path, vae):
    path = tmp_path / "a.safetensors"
    write_latents(path, Posterior(MEAN, LOGVAR), vae)
    save_file(load_file(path), path, LatentReader(path).header.metadata)
    np.testing.assert_array_equal(LatentDataset(tmp_path)[-1]["logvar"], LOGVAR[0])


@pytest.mark.parametrize(
    ("latents", "options", "message"),
    [
        (np.concatenate([MEAN, MEAN]), {}, "holds one clip"),
        (MEAN[0], {}, "Add the missing axis"),
        (MEAN, {"frames": 20}, "not those of 20 frames"),
        (MEAN * 1e6, {"dtype": "float16"}, "infinite values, as float16"),
        (MEAN.astype(int), {}, "floating-point"),
        (MEAN, {"caption": "a" * 2**20}, "caption"),
    ],
)
def test_mistakes_are_named(tmp_path, vae, latents, options, message):
    with pytest.raises(ValueError, match=message):
        write_latents(tmp_path / "a.safetensors", latents, vae, **options)
    with pytest.raises(ValueError, match="holds no latent files"):
        LatentDataset(tmp_path)


def test_write_latents_replaces_only_its_own_files_and_keeps_to_its_suffix(tmp_path, vae):
    save_file({"weights": MEAN}, tmp_path / "a.safetensors")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        write_latents(tmp_path / "a.safetensors", MEAN, vae)
    assert list(load_file(tmp_path / "a.safetensors")) == ["weights"]
    write_latents(tmp_path / "a.safetensors", MEAN, vae, overwrite=True)
    write_latents(tmp_path / "a.safetensors", -MEAN, vae)
    np.testing.assert_array_equal(LatentDataset(tmp_path)[0]["mean"], -MEAN[0])
    with pytest.raises(ValueError, match=r"use \.safetensors"):
        write_latents(tmp_path / "a.latent", MEAN, vae)


def test_a_data_set_holds_the_latents_of_one_encoder(tmp_path):
    vae = random_model("wan2.1")
    write_latents(tmp_path / "a.safetensors", MEAN, vae, model="here")
    write_latents(tmp_path / "b.safetensors", MEAN, jax.tree.map(lambda w: w.astype("bfloat16"), vae), model="moved")
    save_file({"embedding": MEAN}, tmp_path / "text.safetensors")
    examples = LatentDataset(tmp_path)
    assert len(list(examples)) == 2
    write_latents(tmp_path / "b.safetensors", MEAN, jax.tree.map(lambda w: 2 * w, vae), model="here")
    for use in (lambda: LatentDataset(tmp_path), lambda: examples[1], lambda: examples.batches(2)):
        with pytest.raises(ValueError, match=r"a\.safetensors .* and .*b\.safetensors .* different encoders"):
            use()
    assert len(list(LatentDataset(tmp_path, any_encoder=True))) == 2


def test_files_without_a_fingerprint_are_judged_by_their_family_and_name(tmp_path, vae):
    write_latents(tmp_path / "a.safetensors", MEAN, vae, model="here")
    write_latents(tmp_path / "b.safetensors", MEAN, vae, model="moved")
    with pytest.warns(UserWarning, match="here, moved"):
        assert len(LatentDataset(tmp_path)) == 2
    write_latents(tmp_path / "b.safetensors", MEAN, random_model("wan2.1"), model="here")
    assert len(LatentDataset(tmp_path)) == 2
    for other, name in [(random_model("wan2.1"), "tuned"), (abstract_model("wan2.2"), "here")]:
        write_latents(tmp_path / "b.safetensors", MEAN, other, model=name)
        with pytest.raises(ValueError, match="name different models"):
            LatentDataset(tmp_path)


@pytest.fixture
def examples(tmp_path, vae):
    """Eleven, of which every third is narrower."""
    for index in range(11):
        write_latents(tmp_path / f"{index}.safetensors", MEAN[..., : 5 if index % 3 else 3, :], vae, caption=str(index))
    return LatentDataset(tmp_path)


def test_batches_have_one_shape_and_follow_the_seed(examples):
    assert examples.batches(3) == [[0, 3, 6], [9], [1, 2, 4], [5, 7, 8], [10]]
    assert examples.batches(3, seed=1) == examples.batches(3, seed=1) != examples.batches(3, seed=2)
    assert sorted(index for batch in examples.batches(3, seed=1) for index in batch) == list(range(11))
    assert [len(batch) for batch in examples.batches(3, seed=1, drop_remainder=True)] == [3, 3, 3]


def test_pytorch_s_loader_takes_it(examples):
    torch = pytest.importorskip("torch")
    loader = torch.utils.data.DataLoader(pickle.loads(pickle.dumps(examples)), batch_sampler=examples.batches(3))
    batch = next(iter(loader))
    assert (batch["caption"], batch["mean"].shape) == (["0", "3", "6"], (3, 3, 2, 3, 4))
