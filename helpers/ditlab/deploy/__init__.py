"""Run a bundle from `ditlab.jaxport.export`, with no torch, no network and no pickle."""

from ditlab.deploy._flux import Model, load

__all__ = ["Model", "load"]
