"""Loads and saves checkpoints."""

from jaxvae.checkpoints._changes import differences as differences
from jaxvae.checkpoints._config import names_an_autoencoder as names_an_autoencoder
from jaxvae.checkpoints._conversions import WRAPPERS as WRAPPERS
from jaxvae.checkpoints._conversions import Rename as Rename
from jaxvae.checkpoints._conversions import without_wrappers as without_wrappers
from jaxvae.checkpoints._errors import CheckpointError
from jaxvae.checkpoints._errors import NoFamily as NoFamily
from jaxvae.checkpoints._errors import listing as listing
from jaxvae.checkpoints._formats import read_weights as read_weights
from jaxvae.checkpoints._load import check_options as check_options
from jaxvae.checkpoints._load import from_torch, load
from jaxvae.checkpoints._load import load_later as load_later
from jaxvae.checkpoints._parametrizations import computed_weights as computed_weights
from jaxvae.checkpoints._parametrizations import is_weight_hook as is_weight_hook
from jaxvae.checkpoints._read import ConfigOption as ConfigOption
from jaxvae.checkpoints._save import can_save as can_save
from jaxvae.checkpoints._save import check_single_file as check_single_file
from jaxvae.checkpoints._save import default_dtype as default_dtype
from jaxvae.checkpoints._save import loads_in_comfyui as loads_in_comfyui
from jaxvae.checkpoints._save import save
from jaxvae.checkpoints._save import save_single_file as save_single_file
from jaxvae.checkpoints._sources import locate_any_class as locate_any_class
from jaxvae.checkpoints._sources import model_files as model_files
from jaxvae.checkpoints._state_dict import Convert as Convert
from jaxvae.checkpoints._state_dict import load_state_dict, state_dict
from jaxvae.checkpoints._state_dict import matched_tensors as matched_tensors
from jaxvae.checkpoints._tensors import FLOAT_DTYPES as FLOAT_DTYPES
from jaxvae.checkpoints._tensors import Contents as Contents
from jaxvae.checkpoints._tensors import LazyTensor as LazyTensor
from jaxvae.checkpoints._tensors import TorchModule as TorchModule
from jaxvae.checkpoints._tensors import TorchTensor as TorchTensor
from jaxvae.checkpoints._torch_changes import Paddings as Paddings
from jaxvae.checkpoints._torch_changes import copy_paddings_to_flax as copy_paddings_to_flax
from jaxvae.checkpoints._torch_changes import copy_paddings_to_torch as copy_paddings_to_torch
from jaxvae.checkpoints._torch_changes import is_as_built as is_as_built
from jaxvae.checkpoints._torch_changes import layer_changes as layer_changes
from jaxvae.checkpoints._torch_modules import is_from_diffusers as is_from_diffusers
from jaxvae.checkpoints._torch_modules import is_torch_module as is_torch_module
from jaxvae.checkpoints._torch_modules import moment_names as moment_names
from jaxvae.checkpoints._torch_modules import unwrap_autoencoder as unwrap_autoencoder
from jaxvae.checkpoints._variables import MappedVariable as MappedVariable
from jaxvae.checkpoints._variables import export_tensors as export_tensors
from jaxvae.checkpoints._variables import flax_modules as flax_modules
from jaxvae.checkpoints._variables import named_variables as named_variables

__all__ = ["CheckpointError", "from_torch", "load", "load_state_dict", "save", "state_dict"]
