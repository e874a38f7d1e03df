"""How the scheduler cuts a clip. Nothing here is traced."""

import dataclasses
import functools
import math

import jax
import pytest

from jaxvae.compilation.target import Target
from jaxvae.families import abstract_model
from jaxvae.parallel.mesh import Placement
from jaxvae.runtime.call import Call
from jaxvae.runtime.schedule import StepGroup
from jaxvae.runtime.scheduler import Scheduler
from tests import reference
from tests.kernels.cases import H100


@functools.cache
def spec_of(name, dtype):
    return abstract_model(reference.config(name, published=True), dtype=dtype).spec


@pytest.fixture
def scheduler(monkeypatch):
    def scheduler(picture, name="wan2.1", direction="decode", dtype="bfloat16", target=H100, mesh=None, **options):
        spec, pixels = spec_of(name, dtype), (1, 1, *picture, 3)
        shape = pixels if direction == "encode" else spec.latent_shape(pixels)
        place = dataclasses.replace(Placement.find(mesh, None, ()), target=target)
        return Scheduler(Call(spec, direction, (1, *shape[2:]), place, **options))

    monkeypatch.setattr(jax, "__version_info__", max(jax.__version_info__, (0, 11, 2)))
    monkeypatch.setattr("jaxvae.kernels.conv.self_check._run_trials", lambda *_, **__: None)
    return scheduler


def whole(scheduler, frames, on_host=True):
    return scheduler.schedule(frames, starts=True, ends=True, on_host=on_host)


@pytest.mark.parametrize(("picture", "chunk"), [((256, 256), 4), ((480, 832), 2), ((1088, 1920), 1)])
def test_the_back_end_chooses_the_chunk_by_the_picture_alone(scheduler, picture, chunk):
    assert {whole(scheduler(picture), frames).size for frames in range(2, 23)} == {chunk}
    assert scheduler(picture, direction="encode").step_frames == 4 * chunk
    assert scheduler(picture).stream_calls(21)[1].frames == chunk  # Which is what the commands run.


@pytest.mark.parametrize(("frames", "chunk"), [(21, 4), (19, 2), (20, 1)])
def test_what_cannot_be_filled_takes_a_chunk_that_divides_it(scheduler, frames, chunk):
    small = scheduler((256, 256))
    assert whole(small, frames, on_host=False).groups == [
        StepGroup(1, first=True),
        StepGroup(chunk, (frames - 1) // chunk),
    ]
    continued = small.schedule(frames - 1, starts=False, ends=False, on_host=True)
    assert {group.frames for group in continued.groups} == {chunk}


def test_a_mesh_counts_one_devices_pixels(scheduler):
    assert scheduler((720, 1280), mesh=reference.mesh(height=4)).step_frames == 4
    assert scheduler((256, 256), mesh=reference.mesh(time=2)).step_frames == 2 * 4


@pytest.mark.parametrize(
    "options",
    [{"chunk": 1}, {"remat": True}, {"implementation": "xla"}, {"dtype": "float32"}, {"target": Target("cpu")}],
)
def test_everything_else_takes_one(scheduler, options):
    assert scheduler((256, 256), **options).step_frames == 1


@pytest.mark.parametrize("name", ["cogvideox", "ltx-2"])
def test_a_familys_own_chunk_stands(scheduler, name):
    assert scheduler((256, 256), name).step_frames == scheduler((256, 256), name, target=Target("cpu")).step_frames > 1


def test_a_chunk_longer_than_the_clip_is_not_filled(scheduler):
    assert whole(scheduler((256, 256), chunk=1000), 6).groups == [StepGroup(1, first=True), StepGroup(5)]


def test_a_lone_frame_shares_a_clips_program_unless_it_is_a_picture(scheduler):
    assert not whole(scheduler((480, 832)), 1).closes
    assert whole(scheduler((1328, 1328)), 1).closes
    assert whole(scheduler((256, 256), "qwen-image"), 1).closes


@pytest.mark.parametrize("name", ["wan2.1", "cogvideox", "ltx-2", "hunyuan-video-1.5"])
@pytest.mark.parametrize("chunk", [None, 3])
def test_every_way_of_cutting_covers_the_clip_once(scheduler, name, chunk):
    cutter = scheduler((256, 256), name, chunk=chunk)
    for frames in range(1, 70):
        for groups in (
            whole(cutter, frames).groups,
            whole(cutter, frames, on_host=False).groups,
            cutter.stream_calls(frames),
        ):
            assert sum(group.frames * group.times - group.padding for group in groups) == frames
            assert [group.first for group in groups] == [True] + [False] * (len(groups) - 1)
            assert not any(group.padding or group.last for group in groups[:-1])
            assert not cutter.looks_ahead or (groups[-1].last and not groups[-1].padding)
            assert sum(group.frames * group.times for group in groups) <= (cutter.max_frames(frames) or math.inf)


@pytest.mark.parametrize(
    ("name", "direction", "lengths"),
    [
        ("wan2.1", "decode", range(1, 200)),
        ("wan2.1", "encode", range(1, 200, 4)),
        ("cogvideox", "decode", range(3, 200, 2)),
        ("cogvideox", "encode", range(9, 200, 8)),
        ("ltx-2", "encode", range(1, 200, 8)),
        ("hunyuan-video-1.5", "decode", range(1, 30)),
    ],
)
def test_two_steps_serve_every_length(scheduler, name, direction, lengths):
    cutter = scheduler((480, 832), name, direction)
    rooms = {cutter.max_frames(frames) for frames in lengths}
    steps = {(group.frames, group.first, group.last) for frames in lengths for group in whole(cutter, frames).groups}
    assert len(steps) == 2 and len(rooms) == 1
