"""Choose the port for a model."""

from typing import Any

from diffusers import AutoencoderKL, AutoencoderTiny, DiTTransformer2DModel, FluxTransformer2DModel
from diffusers.models.attention import BasicTransformerBlock
from diffusers.models.attention_processor import Attention

from ditlab.tenstorrent._device import Session
from ditlab.tenstorrent.port._dit import DiT, DiTBlock
from ditlab.tenstorrent.port._flux import Flux
from ditlab.tenstorrent.port._layers import Target, refuse
from ditlab.tenstorrent.port._vae import Decoder, TinyDecoder, VAEAttention

_PORTS = {
    DiTTransformer2DModel: DiT,
    AutoencoderKL: Decoder,
    AutoencoderTiny: TinyDecoder,
    FluxTransformer2DModel: Flux,
    BasicTransformerBlock: DiTBlock,
    Attention: VAEAttention,
}
_WEIGHTS = ("bfloat16", "bfloat8_b")
_FIDELITIES = ("LoFi", "HiFi2", "HiFi3", "HiFi4")


def to_ttnn(
    model: Any, session: Session, *, weights: Any = "bfloat16", fidelity: str = "HiFi2"
) -> Any:
    """Return a copy of a model that computes with ttnn, for as long as the session is open.

    A DiT, a VAE or Flux's transformer is used as the original is, with torch tensors. One DiT
    block, or a VAE's attention block, takes and returns the session's tensors.

    Args:
        weights: "bfloat16" or "bfloat8_b", or ttnn's type of that name.
        fidelity: "LoFi", "HiFi2", "HiFi3" or "HiFi4": one to four passes for each product.
    """
    if not isinstance(session, Session):
        raise ValueError("Pass a session, from `with tenstorrent.open_session() as session`.")
    weights = str(getattr(weights, "name", weights)).lower()
    for name, value, known in (("weights", weights, _WEIGHTS), ("fidelity", fidelity, _FIDELITIES)):
        if value not in known:
            raise ValueError(f"{name} must be one of {known}, not {value!r}.")
    if type(model) not in _PORTS:
        kinds = ", ".join(kind.__name__ for kind in _PORTS)
        refuse(f"a {type(model).__name__}", f"It takes one of these, as loaded: {kinds}.")
    return _PORTS[type(model)](Target(session, weights, fidelity), model)
