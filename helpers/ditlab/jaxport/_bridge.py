"""Turn a torch module into what JAX wants: a dict of arrays, and a pure function of it."""

import copy
import functools
import re
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torchax.view
from torch.overrides import TorchFunctionMode
from torchax import interop

type Array = np.ndarray | jax.Array | jax.ShapeDtypeStruct
type Arrays = dict[str, Any]  # a tree of them, as JAX calls it

_ON_JAX = (torchax.tensor.Tensor, torchax.view.View)


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(jnp.bfloat16)
    return tensor.numpy()


def as_function(module: Callable[..., Any]) -> tuple[Arrays, Callable[..., jax.Array]]:
    """Return a module's weights as NumPy arrays, and `apply(weights, *inputs, **keywords)`.

    `apply` takes and returns JAX arrays, and gives the first part of an output class or tuple,
    or the part named by `pick=`. The arrays share the module's memory; a module on the meta
    device gives shapes only. Pass a method, such as `vae.decode`, to run that and not `forward`.
    """
    if not isinstance(owner := getattr(module, "__self__", module), torch.nn.Module):
        raise ValueError(f"Pass a torch module or one of its methods, not {module!r}.")
    tensors = dict(owner.named_parameters()) | dict(owner.named_buffers())
    # A copy without data, so that tracing never touches the caller's module.
    hollow = {id(tensor): tensor.detach().to("meta") for tensor in tensors.values()}
    hollow |= {id(p): torch.nn.Parameter(hollow[id(p)], False) for p in owner.parameters()}
    skeleton, function = copy.deepcopy((owner, module), hollow)
    runner = torch.nn.ModuleDict({"module": skeleton.eval()})
    runner.forward = functools.partial(function)  # functional_call runs only `forward`

    def call(weights: Arrays, args: tuple, kwargs: dict, pick: str | None) -> torch.Tensor:
        with _ConstantsToJax():
            named = {f"module.{name}": weight for name, weight in weights.items()}
            output = torch.func.functional_call(runner, named, args, kwargs)
        return getattr(output, pick) if pick else output if torch.is_tensor(output) else output[0]

    def apply(weights: Arrays, *args: Any, pick: str | None = None, **kwargs: Any) -> jax.Array:
        inputs = jax.tree.map(_on_device, (weights, args, kwargs))
        with torch.no_grad(), precision_of(weights), warnings.catch_warnings():
            # Flux computes its position angles in float64, which JAX rounds to float32.
            warnings.filterwarnings("ignore", "Explicitly requested dtype")
            return interop.call_torch(functools.partial(call, pick=pick), *inputs)

    return {name: _array(tensor) for name, tensor in tensors.items()}, apply


class _ConstantsToJax(TorchFunctionMode):
    """Move a CPU tensor made in `forward`, such as an index, to JAX as it meets a JAX one."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        leaves, structure = jax.tree.flatten((args, kwargs or {}))
        if not any(map(_is_constant, leaves)) or not any(isinstance(x, _ON_JAX) for x in leaves):
            return func(*args, **kwargs or {})
        name = getattr(func, "__name__", "")
        if args and _is_constant(args[0]) and re.fullmatch(r".*[^_]_|__setitem__", name):
            raise ValueError(
                f"This module writes ({name}) into a tensor that it made on the CPU, which JAX "
                "cannot follow. Make that tensor with device=x.device."
            )
        moved = [_moved(leaf) if _is_constant(leaf) else leaf for leaf in leaves]
        args, kwargs = jax.tree.unflatten(structure, moved)
        return func(*args, **kwargs)


def _is_constant(value: Any) -> bool:
    """A scalar is left as it is, since torch lets those mix with any device."""
    return type(value) is torch.Tensor and value.is_cpu and value.ndim > 0


def _moved(constant: torch.Tensor) -> torch.Tensor:
    with jax.ensure_compile_time_eval():  # a mask's values must be known while tracing
        return interop.torch_view(jnp.asarray(_array(constant)))


def precision_of(weights: Arrays) -> AbstractContextManager[None]:
    """Return a context in which float32 stays float32. TPUs and GPUs would round its matmuls."""
    is_exact = any(weight.dtype == jnp.float32 for weight in weights.values())
    return jax.default_matmul_precision("highest" if is_exact else "default")


def _on_device(value: Any) -> Any:
    return jnp.asarray(value) if isinstance(value, np.ndarray) else value


def _array(tensor: torch.Tensor) -> Array:
    if tensor.dtype == torch.int64:  # JAX's integers have 32 bits
        tensor = tensor.int()
    return abstract(tensor) if tensor.is_meta else to_numpy(tensor)


def abstract(tensor: torch.Tensor) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(tensor.shape, jnp.dtype(str(tensor.dtype).removeprefix("torch.")))
