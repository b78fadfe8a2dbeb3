"""Put back what a traced call changes in a model."""

from typing import Any

import torch


class Snapshot:
    """Copies of modules' buffers, and of those parameters that an op is about to write into."""

    def __init__(self) -> None:
        self._buffers: dict[torch.nn.Module, dict[str, torch.Tensor]] = {}
        self._parameters: dict[int, torch.Tensor] = {}  # by address, since views share it
        self._values: dict[torch.Tensor, torch.Tensor] = {}

    def add(self, root: torch.nn.Module) -> None:
        for module in () if root in self._buffers else root.modules():
            if module not in self._buffers:
                self._buffers[module] = dict(module.named_buffers(recurse=False))
                self._values |= {one: one.clone() for one in self._buffers[module].values()}
                self._parameters |= {_address(one): one for one in module.parameters(recurse=False)}

    def before_writing(self, target: Any) -> None:
        parameter = self._parameters.get(address) if (address := _address(target)) else None
        if parameter is not None and parameter not in self._values:
            self._values[parameter] = parameter.detach().clone()

    def restore(self) -> None:
        for module, before in self._buffers.items():
            for name, now in [*module.named_buffers(recurse=False)]:
                if now is not before.get(name):
                    setattr(module, name, before.get(name))
        for tensor, value in self._values.items():
            if tensor.shape != value.shape:
                tensor.data = value
            elif not tensor.is_meta and not torch.equal(tensor, value):
                tensor.data.copy_(value)


def _address(tensor: Any) -> int:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return tensor.untyped_storage().data_ptr() if is_plain and not tensor.is_meta else 0
