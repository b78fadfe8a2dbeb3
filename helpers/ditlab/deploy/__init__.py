"""Run a bundle from `ditlab.jaxport`, with no torch, no network and no pickle."""

from ditlab.deploy._models import DiTModel, Model, load

__all__ = ["DiTModel", "Model", "load"]
