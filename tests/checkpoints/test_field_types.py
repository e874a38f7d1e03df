"""A config's value of another type than its field's means the same as the proper one, or is refused by name."""

import json

import numpy as np
import pytest

import jaxvae
from jaxvae.families import abstract_model, families
from tests import reference


def changed(value, change):
    return [changed(entry, change) for entry in value] if isinstance(value, list | tuple) else change(value)


def as_other_programs_write_it(value):
    """Whole numbers become floats and flags become 0 or 1."""
    return int(value) if isinstance(value, bool) else float(value) if isinstance(value, int) else value


@pytest.mark.parametrize("family", families().values(), ids=families())
def test_every_field_takes_an_equal_value_and_names_itself_for_any_other(family):
    proper = json.dumps(family.typed(family.defaults))
    for change in (as_other_programs_write_it, lambda value: value if value is None else np.array(value)[()]):
        given = {name: changed(value, change) for name, value in family.defaults.items()}
        assert json.dumps(family.typed(given)).replace('magnitude": 3.0', 'magnitude": 3') == proper
    for name, value in family.defaults.items():
        is_text = "str" in str(changed(value, type))
        for wrong in ({"a": 1}, float("nan"), [[None]], 4 if is_text else "4", [4] if is_text else ["false"]):
            with pytest.raises(ValueError, match=f"config's {name} is .*, but must be "):
                family.typed({name: wrong})


def test_a_folder_whose_config_has_floats_is_the_same_model(tmp_path):
    vae = reference.tiny("wan2.1")[1]
    jaxvae.save(vae, tmp_path)
    config = {name: changed(value, as_other_programs_write_it) for name, value in vae.config.items()}
    (tmp_path / "config.json").write_text(json.dumps(config))
    again = jaxvae.load(tmp_path, config={"latents_std": np.array(vae.config.latents_std)})
    assert json.dumps(dict(again.config)) == json.dumps(dict(vae.config))


@pytest.mark.parametrize(
    ("field", "value"),
    [("z_dim", 4.5), ("z_dim", None), ("z_dim", True), ("z_dim", 0), ("num_res_blocks", -1), ("is_residual", "false")],
)
def test_a_value_that_cannot_be_meant_is_named(field, value):
    with pytest.raises(ValueError, match=f"{field}( is |=){value!r}"):
        abstract_model(reference.config("wan2.1") | {field: value})


@pytest.mark.parametrize("name", ["wan2.1", "sdxl"])
def test_statistics_of_another_length_are_named(name):
    vae = abstract_model(reference.config(name) | {"latents_mean": [0.0], "latents_std": [1.0] * 4})
    with pytest.raises(ValueError, match="latents_mean has 1 values"):
        vae.normalize(reference.random(*(1,) * (3 + vae.is_video), 4))
