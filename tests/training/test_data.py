"""The batches of `finetune`."""

import jax
import numpy as np
import pytest
from jax.sharding import Mesh
from PIL import Image

from jaxvae.training import Recipe
from jaxvae.training._data import Dataset, usable_files
from jaxvae.video import Excerpt, caching
from tests.video.clips import make_video, numbered, numbers

ONE = Mesh(jax.devices()[:1], ("batch",))
SETTINGS = {"size": (16, 16), "frames": 2, "batch": 4, "steps_per_read": 3, "held_out": 0, "steps": 7}


def batches(folder, done=0, mesh=ONE, **changes):
    recipe = Recipe(**SETTINGS | changes)
    names, _ = usable_files(caching.SourceFolder(folder), recipe, recipe.frames)
    with Dataset(folder, names, recipe, alpha=False).batches(done, mesh) as made:
        return np.stack(list(made))


def test_a_batch_depends_on_the_seed_and_its_step_alone(folder):
    whole = batches(folder / "videos")
    assert whole.shape == (7, 1, 4, 2, 16, 16, 3) and len(np.unique(whole.reshape(28, -1), axis=0)) == 28
    np.testing.assert_array_equal(batches(folder / "videos", done=4), whole[4:])
    np.testing.assert_array_equal(batches(folder / "videos", steps=2), whole[:2])
    split = batches(folder / "videos", mesh=Mesh(jax.devices()[:2], ("batch",)), batch=2, accumulate=2)
    np.testing.assert_array_equal(split.reshape(whole.shape), whole)
    assert not np.array_equal(batches(folder / "videos", seed=1), whole)


@pytest.mark.parametrize(("length", "offsets"), [(40, [0, 1, 2, 3, 4, 5]), (5, [0, 1, 2, 3, 0, 1])])
def test_the_steps_of_a_read_take_consecutive_clips(tmp_path, length, offsets):
    make_video(tmp_path / "a.mp4", numbered(length, 16, 16))
    for slot in np.moveaxis(batches(tmp_path, steps=3)[:, 0], 1, 0):
        shown = np.array(numbers(slot.reshape(6, -1)))
        assert list(shown - shown[0]) == offsets


def test_a_picture_is_a_still_clip_cropped_anywhere_at_any_scale_up_to_its_own(tmp_path):
    rows, columns = np.mgrid[:64, :128].astype(np.uint8)
    Image.fromarray(np.stack([4 * rows, 2 * columns, 0 * rows], -1)).save(tmp_path / "a.png")
    clips = batches(tmp_path, steps=20, steps_per_read=1).reshape(-1, 2, 16, 16, 3).astype(int)
    np.testing.assert_array_equal(clips[:, 0], clips[:, 1])
    down, across = ((clips[:, 0, 13, 13, :2] - clips[:, 0, 3, 3, :2]) / [40, 20]).T  # In the picture's own pixels.
    np.testing.assert_allclose(down, across, rtol=0.1)
    assert 0.95 < down.min() < 1.2 and 3.5 < down.max() < 4.1
    assert clips[..., 1].min() < 10 and clips[..., 1].max() > 245


def test_held_out_files_are_never_trained_on(tmp_path):
    for level in range(3):
        Image.new("RGB", (16, 16), (level,) * 3).save(tmp_path / f"{level}.png")
    dataset = Dataset(tmp_path, ["0.png", "1.png", "2.png"], Recipe(**SETTINGS | {"held_out": 1}), alpha=False)
    (held_out,) = dataset.held_out().values()
    assert {*np.unique(batches(tmp_path, held_out=1))} == {0, 1, 2} - {held_out.max()}


def test_files_that_go_missing_during_a_run_are_named_and_passed_over(tmp_path):
    Image.new("RGB", (16, 16), (7, 7, 7)).save(tmp_path / "kept.png")
    dataset = Dataset(tmp_path, ["kept.png", "gone.png"], Recipe(**SETTINGS), alpha=False)
    with pytest.warns(UserWarning, match="cannot be read.*gone.png"), dataset.batches(0, ONE) as made:
        assert {*np.unique(list(made))} == {7}
    dataset = Dataset(tmp_path, ["gone.png", "gone too.png"], Recipe(**SETTINGS | {"held_out": 1}), alpha=False)
    with pytest.warns(UserWarning, match="not scored.*gone"):
        assert dataset.held_out() == {}


def test_bad_files_are_named_and_passed_over(tmp_path, monkeypatch):
    for name, length in {"good": 4, "short": 2, "damaged later": 4}.items():
        make_video(tmp_path / f"{name}.mp4", numbered(length, 16, 16))
    (tmp_path / "broken.mp4").write_text("not a video")
    read = Excerpt.read

    def failing(excerpt, **options):
        if "damaged" in excerpt.source.path.name:
            raise ValueError(f"{excerpt.source.path} is damaged")
        return read(excerpt, **options)

    monkeypatch.setattr(Excerpt, "read", failing)
    with pytest.warns(UserWarning) as caught:
        assert len(batches(tmp_path, frames=3)) == 7
    for name in ("broken.mp4 is not a video", "short.mp4 has 2 frames", "damaged later.mp4 is damaged"):
        assert any(name in str(warning.message) for warning in caught)
    (tmp_path / "good.mp4").unlink()
    with pytest.warns(UserWarning), pytest.raises(ValueError, match="20 clips in a row"):
        batches(tmp_path, frames=3)
