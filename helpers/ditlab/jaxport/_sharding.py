"""How Flux's weights are split over the "model" axis of a mesh. Notebook 09 gives the reasons."""

import re
from typing import Any

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

# A torch matrix is (outputs, inputs). The last names in each are T5's.
_BY_OUTPUT = r"(to_[qkv]|add_[qkv]_proj|net\.0\.proj|proj_mlp|\.[qkv]|\.wi(_\d)?)\.\w+$"
_BY_INPUT = r"(to_out\.0|to_add_out|net\.2|\.linear|\d\.proj_out|\.o|\.wo)\.weight$"


def partition_spec(name: str) -> PartitionSpec:
    """Return how to split the weight of this name, in Flux's transformer or in T5."""
    if re.search(_BY_OUTPUT, name):
        return PartitionSpec("model")
    return PartitionSpec(None, "model") if re.search(_BY_INPUT, name) else PartitionSpec()


def checked_mesh(mesh: Any, heads: int) -> Mesh:
    """Return the mesh with automatic axes, which torchax needs and newer JAX leaves out."""
    if not isinstance(mesh, Mesh) or set(mesh.axis_names) != {"data", "model"}:
        raise ValueError("mesh must be a jax.sharding.Mesh with the axes 'data' and 'model'.")
    if heads % mesh.shape["model"]:
        fitting = [n for n in range(1, heads + 1) if heads % n == 0]
        raise ValueError(
            f"{heads} attention heads cannot be split {mesh.shape['model']} ways. Give the 'model' "
            f"axis one of the sizes {fitting}, and the other devices to 'data'."
        )
    return Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * 2)


def place(array: Any, mesh: Mesh, spec: PartitionSpec) -> jax.Array:
    """Copy to each device of this process its part of a NumPy array; all of it, if it is uneven."""
    if any(axis and size % mesh.shape[axis] for size, axis in zip(array.shape, spec, strict=False)):
        spec = PartitionSpec()
    return jax.make_array_from_callback(
        array.shape, NamedSharding(mesh, spec), lambda i: array[i].copy()
    )
