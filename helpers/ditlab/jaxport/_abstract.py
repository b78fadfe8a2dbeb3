"""Compile the real Flux transformer for a mesh, without any weights, and read off what it costs."""

import re
from collections import Counter
from collections.abc import Callable

import jax
import torch
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ditlab._full_size import on_meta
from ditlab.jaxport._bridge import abstract, as_function
from ditlab.jaxport._sharding import checked_mesh, partition_spec

_COLLECTIVES = ("all-reduce", "all-gather", "all-to-all", "collective-permute")


def compile_abstractly(
    mesh: Mesh, rules: Callable[[str], PartitionSpec] = partition_spec, *, depth: int | None = None
) -> dict[str, float]:
    """Compile one bfloat16 step of FLUX.1-dev at 1024 px, with one picture on each data shard.

    Returns the GB of arguments and of temporaries on each device, and the count of each kind of
    collective, as this JAX's backend compiles it. `depth` is the number of blocks, by default 57.
    """
    model, inputs = on_meta("flux", depth=depth)
    mesh = checked_mesh(mesh, 24)
    weights, apply = as_function(torch.nn.Module.to(model, torch.bfloat16))

    def spread(array: jax.ShapeDtypeStruct, spec: PartitionSpec) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=NamedSharding(mesh, spec))

    def argument(tensor: torch.Tensor) -> jax.ShapeDtypeStruct:
        if len(tensor) > 1:  # position ids, which have no batch
            return spread(abstract(tensor), PartitionSpec())
        batch = tensor.bfloat16().expand(mesh.shape["data"], *tensor.shape[1:])
        return spread(abstract(batch), PartitionSpec("data"))

    placed = {name: spread(array, rules(name)) for name, array in weights.items()}
    compiled = jax.jit(apply).lower(placed, *map(argument, inputs)).compile()
    memory = compiled.memory_analysis()
    assert memory is not None
    found = Counter(
        re.findall(rf" ({'|'.join(_COLLECTIVES)})(?:-start)?\(", compiled.as_text() or "")
    )
    return {
        "arguments GB": round(memory.argument_size_in_bytes / 1e9, 2),
        "temporaries GB": round(memory.temp_size_in_bytes / 1e9, 2),
        **{kind: found[kind] for kind in _COLLECTIVES},
    }
