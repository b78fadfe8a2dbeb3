"""The DiT: building, loading, labelling and sampling it. `ditlab` exports these names."""

from ditlab.dit._labels import class_ids as class_ids
from ditlab.dit._labels import class_names as class_names
from ditlab.dit._load import load_dit as load_dit
from ditlab.dit._load import save_dit as save_dit
from ditlab.dit._model import official_state_dict as official_state_dict
from ditlab.dit._sample import sample_latents as sample_latents
from ditlab.dit._sample import sample_steps as sample_steps
from ditlab.dit._schedule import alpha_bars as alpha_bars
