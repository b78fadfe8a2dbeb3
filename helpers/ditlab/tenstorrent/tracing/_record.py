"""Feed ttnn's tracer every op and module call exactly once.

Left to itself, ttnn 0.81 misses ops on plain tensors, adds those that meta kernels run inside,
rebuilds outputs as other types, and leaves its tensors and names on the model. So the model runs on
plain tensors, and the tracer follows along on placeholders without data.
"""

import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ditlab.tenstorrent.tracing._flops import FlopCount
from ditlab.tenstorrent.tracing._names import Paths

# These return no tensor, but they compute, and on a card they wait for the device.
_READS = {"item", "tolist", "numpy", "bool", "int", "float", "index", "equal", "allclose"}


@dataclasses.dataclass(eq=False)
class Op:
    """Stands for a torch function in ttnn's graph, and holds its row of the table."""

    op: str
    module: str
    input_shapes: list[tuple[int, ...]]
    output_shapes: list[tuple[int, ...]]
    flops: int

    @property
    def __name__(self) -> str:
        return self.op

    def __call__(self, *_: torch.Tensor) -> list[torch.Tensor]:
        return [torch.empty(shape, device="meta") for shape in self.output_shapes or [()]]


class Call(torch.nn.Module):
    """Stands for one call of a module in ttnn's graph."""

    def __init__(self, kind: str, path: str, body: Callable[..., Any]) -> None:
        super().__init__()
        self.kind, self.path, self.body = kind, path, [body]
        self.__ttnn_tracer_name__ = kind  # ttnn writes this into DOT text unescaped

    def forward(self, *placeholders: torch.Tensor) -> Any:
        return self.body.pop()(*placeholders)


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping):
        yield from tensors_in([*value.values()])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from tensors_in([getattr(value, f.name, None) for f in dataclasses.fields(value)])


class Recorder(TorchFunctionMode):
    """Runs a function inside `ttnn.tracer.trace()`, and keeps the ops in the order they ran."""

    def __init__(self, ttnn: Any, fn: Callable[..., Any]) -> None:
        super().__init__()
        self.ops: list[Op] = []
        self._ttnn, self._tracer, self._fn, self._paths = ttnn, ttnn.torch_tracer, fn, Paths(fn)
        self._path, self._placeholders = "", WeakIdKeyDictionary()  # of the module that is running
        self._thread, self._listening = threading.get_ident(), False
        self._buffers: dict[torch.Tensor, torch.Tensor] = {}

    def run(self, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        """Return the function's result, and ttnn's node operation for the whole call."""
        tracer, module_call = self._tracer, torch.nn.Module.__call__
        factories = {name: getattr(torch, name) for name in tracer.TORCH_CREATION_OPERATION_NAMES}
        if tracer.is_tracing_enabled():
            raise ValueError("A ttnn trace is already running. Call trace outside of it.")
        try:
            with self._ttnn.manage_config("enable_fast_runtime_mode", False):  # noqa: SIM117
                with self._ttnn.tracer.trace(), torch.no_grad(), self:
                    # ttnn has just replaced these, and would record them a second time.
                    vars(torch).update(factories)
                    torch.nn.Module.__call__ = functools.partialmethod(  # type: ignore[method-assign, assignment]
                        lambda module, /, *a, **k: self._call_module(module_call, module, a, k)
                    )
                    result = self._enclose(self._fn, "", "", args, kwargs)
                    top = tracer.GRAPH_STACK[0]
                    return result, top.nodes[max(top)]["operation"]
        finally:
            vars(torch).update(factories)
            torch.nn.Module.__call__ = module_call  # type: ignore[method-assign]
            for buffer, before in self._buffers.items():
                buffer.data.copy_(before)

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not self._listening:
            return func(*args, **kwargs)
        inputs = [*tensors_in([args, kwargs])]
        input_shapes = [tuple(tensor.shape) for tensor in inputs]
        with self._listen(False):
            with FlopCount() as flops:
                result = func(*args, **kwargs)
            name = (func.__self__ if func.__name__ == "__get__" else func).__name__
            name = name[2:-2] if name.startswith("__") else name
            outputs = inputs[:1] if name == "setitem" else [*tensors_in(result)]
            if outputs or name in _READS:
                shapes = [tuple(tensor.shape) for tensor in outputs]
                self.ops.append(op := Op(name, self._path, input_shapes, shapes, flops.total))
                placeholders = self._tracer.TracedTorchTensor.__torch_function__(
                    op, (), [self._placeholder(tensor) for tensor in inputs]
                )
                self._placeholders.update(zip(outputs, placeholders, strict=False))
        return result

    def _call_module(self, call: Any, module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
        body = functools.partial(call, module)
        if threading.get_ident() != self._thread or not self._listening:
            return body(*args, **kwargs)
        if module.training:  # batch norm would learn from the traced batch
            with self._listen(False):
                for buffer in module.buffers(recurse=False):
                    self._buffers.setdefault(buffer, buffer.clone())
        try:
            return self._enclose(
                body, type(module).__name__, self._paths.enter(module), args, kwargs
            )
        finally:
            self._paths.leave()

    def _enclose(self, body: Any, kind: str, path: str, args: Any, kwargs: Any) -> Any:
        """Run `body` as one module node, with a graph of its own inside."""
        inputs, results = [*tensors_in([args, kwargs])], []

        def inside(*placeholders: torch.Tensor) -> list[torch.Tensor]:
            outer = self._path, self._placeholders
            self._path, self._placeholders = path, WeakIdKeyDictionary()
            self._placeholders.update(zip(inputs, placeholders, strict=True))
            try:
                with self._listen(True):
                    results.append(body(*args, **kwargs))
                return [self._placeholder(tensor) for tensor in tensors_in(results)]
            finally:
                self._path, self._placeholders = outer

        with self._listen(False):
            placeholders = self._tracer.traced_module_forward(
                Call(kind, path, inside), *map(self._placeholder, inputs)
            )
            self._placeholders.update(zip(tensors_in(results), placeholders, strict=True))
        return results[0]

    def _placeholder(self, tensor: torch.Tensor) -> torch.Tensor:
        """Weights, and tensors from outside the module, get a new placeholder."""
        if tensor not in self._placeholders:
            empty = torch.empty(tensor.shape, device="meta")
            self._placeholders[tensor] = self._tracer.create_input_tensor(empty)
        return self._placeholders[tensor]

    @contextmanager
    def _listen(self, listening: bool) -> Iterator[None]:
        before, self._listening = self._listening, listening
        try:
            yield
        finally:
            self._listening = before
