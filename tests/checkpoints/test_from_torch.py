"""`from_torch` copies a module as it is found in the wild."""

import copy

import pytest
import torch

import jaxvae
from jaxvae.checkpoints.mapping import export
from tests import reference
from tests.checkpoints.layouts import assert_same_tensors, diffusers_skeleton


@pytest.fixture
def model():
    return copy.deepcopy(reference.tiny("wan2.1")[0])


def weights_of(model):
    return {name: tensor.float().numpy().copy() for name, tensor in model.state_dict().items()}


def test_a_half_precision_channels_last_module_in_training_is_copied(model):
    model = model.bfloat16().train().requires_grad_(True)
    model.decoder.conv_in.to(memory_format=torch.channels_last_3d)
    assert_same_tensors(dict(export(jaxvae.from_torch(model))), weights_of(model))
    assert model.training and model.dtype == torch.bfloat16


def test_the_copy_shares_no_memory(model):
    vae, before = jaxvae.from_torch(model), weights_of(model)
    for parameter in model.parameters():
        parameter.zero_()
    assert_same_tensors(dict(export(vae)), before)


def test_subclasses_and_wrappers_are_seen_through(model):
    model.__class__ = type("Mine", (type(model),), {})
    wrapped = torch.compile(torch.nn.DataParallel(model), backend="eager")
    assert_same_tensors(dict(export(jaxvae.from_torch(wrapped))), weights_of(model))


def test_modules_that_cannot_be_copied(model):
    with pytest.raises(ValueError, match=r"Got a Linear.*pipe\.vae"):
        jaxvae.from_torch(torch.nn.Linear(1, 1))
    with pytest.raises(ValueError, match="meta device"):
        jaxvae.from_torch(diffusers_skeleton(reference.config("wan2.1")))
    model.decoder.adapter = torch.nn.Linear(1, 1, bias=False)
    with pytest.raises(ValueError, match=r"1 unused: decoder\.adapter\.weight"):
        jaxvae.from_torch(model)
    with pytest.raises(ValueError, match="float8_e4m3fn"):
        jaxvae.from_torch(model.to(torch.float8_e4m3fn))
