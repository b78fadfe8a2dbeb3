"""Run a bundle from `ditlab.jaxport`, with no torch, no network and no pickle."""

from ditlab.deploy._dit import DiTModel
from ditlab.deploy._flux import Model
from ditlab.deploy._load import load

__all__ = ["DiTModel", "Model", "load"]
