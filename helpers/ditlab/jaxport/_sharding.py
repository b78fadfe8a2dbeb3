"""How Flux's weights are split over the "model" axis of a mesh. Notebook 09 gives the reasons."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

# A torch matrix is (outputs, inputs). The first layer of a pair is split by output and the second
# by input, so that only the pair's result has to be summed. Each rule lists ends of layers' names.
_BY_OUTPUT = {
    "attention in": ("to_q", "to_k", "to_v", "add_q_proj", "add_k_proj", "add_v_proj"),
    "MLP up": ("net.0.proj", "proj_mlp"),
    "T5 attention in": (".q", ".k", ".v"),
    "T5 MLP up": (".wi", ".wi_0", ".wi_1"),
}
_BY_INPUT = {
    "attention out": ("to_out.0", "to_add_out"),
    "MLP down": ("net.2",),
    "single block out": (".proj_out",),  # not the model's last layer, which has no dot
    "adaLN": (".linear",),
    "T5 attention out": (".o",),
    "T5 MLP down": (".wo",),
}


def partition_spec(name: str) -> PartitionSpec:
    """Return how to split the weight of this name, in Flux's transformer or in T5.

    Any other name is copied to every device. For another model, check `sharded_share`.
    """
    layer, _, kind = name.replace(".base_layer.", ".").rpartition(".")
    # A LoRA is B @ A. B has the layer's outputs and A its inputs, so only one of them is split.
    layer, _, lora = layer.partition(".lora_")
    if any(map(layer.endswith, _BY_OUTPUT.values())) and lora[:1] in ("", "B"):
        return PartitionSpec("model")
    if any(map(layer.endswith, _BY_INPUT.values())) and lora[:1] in ("", "A") and kind == "weight":
        return PartitionSpec(None, "model")
    return PartitionSpec()


def sharded_share(
    weights: Mapping[str, Any], rules: Callable[[str], PartitionSpec] = partition_spec
) -> float:
    """Return the share of the weights' bytes, from 0 to 1, that `rules` split over devices."""
    sizes = {name: array.size * array.dtype.itemsize for name, array in weights.items()}
    return sum(size for name, size in sizes.items() if any(rules(name))) / (
        sum(sizes.values()) or 1
    )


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
