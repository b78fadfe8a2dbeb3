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

from ditlab.common._kernels import TorchDispatchMode, decomposition, no_dispatch_modes, written_by
from ditlab.tenstorrent.tracing import _flops
from ditlab.tenstorrent.tracing._names import Paths
from ditlab.tenstorrent.tracing._state import Snapshot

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
        self.uncounted: set[str] = set()
        self._ttnn, self._tracer, self._fn, self._paths = ttnn, ttnn.torch_tracer, fn, Paths(fn)
        self._path, self._placeholders = "", WeakIdKeyDictionary()  # of the module that is running
        self._thread, self._listening = threading.get_ident(), False
        self._snapshot, self._kernels = Snapshot(), _Kernels(self)

    def run(self, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        """Return the function's result, and ttnn's node operation for the whole call."""
        tracer, module_call = self._tracer, torch.nn.Module.__call__
        factories = {name: getattr(torch, name) for name in tracer.TORCH_CREATION_OPERATION_NAMES}
        if tracer.is_tracing_enabled():
            raise ValueError("A ttnn trace is already running. Call trace outside of it.")
        args, kwargs = self._plain(args), self._plain(kwargs)
        for root in self._paths.roots:
            self._snapshot.add(root)
        try:
            with (
                self._ttnn.manage_config("enable_fast_runtime_mode", False),
                torch.compiler.set_stance("force_eager"),
                self._ttnn.tracer.trace(),
                torch.no_grad(),
                self,
                self._kernels,
            ):
                # ttnn has just replaced these, and would record them a second time.
                vars(torch).update(factories)
                torch.nn.Module.__call__ = functools.partialmethod(  # type: ignore[method-assign, assignment]
                    lambda module, /, *a, **k: self._call_module(module_call, module, a, k)
                )
                result = self._enclose(self._fn, "", "", args, kwargs)
                top = tracer.GRAPH_STACK[0]
                return self._plain(result), top.nodes[max(top)]["operation"]
        finally:
            vars(torch).update(factories)
            torch.nn.Module.__call__ = module_call  # type: ignore[method-assign]
            self._snapshot.restore()

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not self._listening:
            return func(*args, **kwargs)
        with self._listen(False):
            inputs, self._kernels.flops = [*tensors_in([args, kwargs])], 0
            if self._tracer.TracedTorchTensor in map(type, inputs):
                args, kwargs = self._plain(args), self._plain(kwargs)
            input_shapes = [tuple(tensor.shape) for tensor in inputs]
            result = func(*args, **kwargs)
            func = getattr(func, "overloadpacket", func)  # a kernel that TorchScript called
            name = (func.__self__ if func.__name__ == "__get__" else func).__name__
            name = name[2:-2] if name.startswith("__") else name
            outputs = inputs[:1] if name == "setitem" else [*tensors_in(result)]
            if outputs or name in _READS:
                shapes = [tuple(tensor.shape) for tensor in outputs]
                self.ops.append(
                    op := Op(name, self._path, input_shapes, shapes, self._kernels.flops)
                )
                with no_dispatch_modes():  # ttnn's own ops need no counting
                    placeholders = self._tracer.TracedTorchTensor.__torch_function__(
                        op, (), [self._placeholder(tensor) for tensor in inputs]
                    )
                self._placeholders.update(zip(outputs, placeholders, strict=False))
        return result

    def _call_module(self, call: Any, module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
        body = functools.partial(call, module)
        if threading.get_ident() != self._thread or not self._listening:
            return body(*args, **kwargs)
        with self._listen(False):
            self._snapshot.add(module)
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

    def _plain(self, value: Any) -> Any:
        """Unwrap the tensors of an earlier `ttnn.tracer.trace()`, which would spread to results."""
        if isinstance(value, self._tracer.TracedTorchTensor):
            return torch.Tensor.as_subclass(value, torch.Tensor)
        if type(value) is dict:
            return {key: self._plain(item) for key, item in value.items()}
        return type(value)(map(self._plain, value)) if type(value) in (list, tuple) else value

    @contextmanager
    def _listen(self, listening: bool) -> Iterator[None]:
        before, self._listening = self._listening, listening
        try:
            yield
        finally:
            self._listening = before


class _Kernels(TorchDispatchMode):
    """Sees the kernels beneath each torch function, and adds their work to `flops`."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.flops, self._recorder = 0, recorder

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, recorder = kwargs or {}, self._recorder
        if recorder._listening:  # TorchScript and C++ call kernels with no torch function around
            with self:
                return recorder.__torch_function__(func, types, args, kwargs)
        if simpler := decomposition(func):  # in inference mode, `linear` and its like arrive whole
            with self:
                return simpler(*args, **kwargs)
        for target in written_by(func, args):
            recorder._snapshot.before_writing(target)
        result = func(*args, **kwargs)
        if (flops := _flops.count(func, args, kwargs, result)) is None:
            recorder.uncounted.add(str(func.overloadpacket))
        self.flops += flops or 0
        return result
