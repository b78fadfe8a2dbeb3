"""Train a LoRA for Flux."""

import copy
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import diffusers
import torch
from safetensors.torch import save

from ditlab.common._checks import whole_number
from ditlab.common._files import PathLike, atomic
from ditlab.flux._compile import sharing_weights
from ditlab.flux._pipeline import FluxPipeline, check_pipeline, settings_of, tidy_progress
from ditlab.training._checkpoint import weights_as_data
from ditlab.training._loop import Recipe, fit
from ditlab.training._lora_data import Examples, examples_of, kept_examples
from ditlab.training._processes import joined, own_rows, wait_for_all

_FILE = "pytorch_lora_weights.safetensors"  # where diffusers looks in a folder
_KEEP_WEIGHT = 0.6


class Lora(NamedTuple):
    """A trained adapter: its averaged weights under diffusers' keys, and every step's loss."""

    weights: dict[str, torch.Tensor]
    losses: list[float]

    def save(self, path: PathLike) -> Path:
        """Write a .safetensors file, or one in a folder, for `load_lora_weights`. Return it."""
        path = Path(path).expanduser()
        if path.suffix != ".safetensors":
            if path.is_file() or path.suffix in (".pt", ".pth", ".bin", ".ckpt"):
                raise ValueError(f"{path} is neither a .safetensors file nor a folder.")
            path /= _FILE
        with atomic(path) as draft:
            draft.write_bytes(save(self.weights, {"format": "pt"}))
        return path


def train_lora(
    pipe: diffusers.FluxPipeline,
    pictures: Any,
    prompts: str | Sequence[str] | None,
    recipe: Recipe,
    *,
    rank: int = 8,
    checkpoint: PathLike | None = None,
    keep: Sequence[str] | None = None,
    name: str = "default",
    save_every: int = 100,
    stop_at: int | None = None,
    callback: Callable[[int, Any], object] | None = None,
    callback_every: int = 100,
    progress: bool = True,
) -> Lora:
    """Train a LoRA on some pictures, and leave it as the active adapter of `pipe`.

    `fit` has the options that are not listed. If training fails, `pipe` stays as it was.

    Args:
        pictures: a folder, what `read_folder` returned, or a list of PIL images of one size.
        prompts: one for each picture; or one for all that have no caption in a .txt file beside
            them; or None, if each has one.
        recipe: its `label_dropout` is the share of captions that are replaced by an empty one.
        checkpoint: resumes as `train`'s does. For run.pt, the adapter is also saved as
            run.lora.safetensors.
        keep: prompts that the model should go on drawing as it does now. By default, the mini's
            own subjects for the mini, and none for other models.
        name: the adapter's name in `pipe`. An earlier one of that name is replaced.
        callback: gets the step's number, and a pipeline with the adapter as it is by then.
    """
    _check_trainable(pipe)
    rank = whole_number("rank", rank, 1, pipe.transformer.inner_dim)
    if not isinstance(name, str) or not name or "." in name:
        raise ValueError(f"name must be a word without a dot, not {name!r}.")
    plain = _plain_copy(pipe)
    new = examples_of(plain, pictures, prompts, progress)
    kept = kept_examples(plain, keep, new, progress)
    data = [*new, *(kept or ()), weights_as_data(plain.transformer)]
    guidance = settings_of(pipe).guidance
    model = plain.transformer
    layers, adapter = _add_adapter(model, rank, recipe.seed)

    def use(adapter: Any) -> None:
        """`fit` copies what it trains, so it gets the adapter alone, whose copy is put in here."""
        for layer, pair in zip(layers.values(), adapter, strict=True):
            layer.lora_A["default"], layer.lora_B["default"] = pair

    def loss(adapter: Any, generator: torch.Generator, step: int) -> torch.Tensor:
        use(adapter)
        inputs, velocity = _batch(
            new, model, guidance, recipe.batch_size, recipe.label_dropout, generator
        )
        error = (model(**inputs).sample.float() - velocity).square().mean()
        if kept is None or step % 2:  # every second step is enough
            return error
        inputs, _ = _batch(kept, model, guidance, recipe.batch_size, 0.0, generator)
        with torch.no_grad():
            model.disable_adapters()
            before = model(**inputs).sample.float()
            model.enable_adapters()
        return error + _KEEP_WEIGHT * (model(**inputs).sample.float() - before).square().mean()

    def preview(step: int, average: Any) -> None:
        use(average)
        callback(step, plain) if callback else None

    with joined() as is_first:
        trained = fit(
            adapter,
            loss,
            recipe,
            data=data,
            optimizers=lambda one: [_adam(one)],
            checkpoint=checkpoint,
            save_every=save_every,
            stop_at=stop_at,
            callback=callback and preview,
            callback_every=callback_every,
            progress=progress,
        )
        weights = {
            f"transformer.{path}.lora_{side}.weight": part.weight.detach().cpu()
            for path, pair in zip(layers, trained.model, strict=True)
            for side, part in zip("AB", pair, strict=True)
        }
        lora = Lora(weights, trained.losses)
        if checkpoint is not None and is_first:
            lora.save(Path(checkpoint).with_suffix(".lora.safetensors"))
        wait_for_all()
    _activate(pipe, lora, name)
    return lora


def _adam(adapter: torch.nn.Module) -> torch.optim.Optimizer:
    """Not Muon, which teaches such thin matrices more slowly."""
    return torch.optim.AdamW(adapter.parameters(), betas=(0.9, 0.99), weight_decay=0, foreach=True)


def _check_trainable(pipe: Any) -> None:
    check_pipeline(pipe)
    if hasattr(pipe.transformer, "_hf_hook"):
        raise ValueError(
            "This pipeline is offloaded to RAM, and cannot be trained. Use a GPU that holds it, "
            "or the mini."
        )
    if getattr(pipe, "token_range", None) or hasattr(pipe.transformer, "_orig_mod"):
        raise ValueError("This pipeline is compiled. Train the one it was made from, then compile.")


def _plain_copy(pipe: Any) -> FluxPipeline:
    """Return a pipeline with the same weights, in the same memory, and without adapters."""
    own = {name: sharing_weights(getattr(pipe, name)) for name in ("transformer", "text_encoder")}
    plain = FluxPipeline(**pipe.components | own | {"scheduler": copy.deepcopy(pipe.scheduler)})
    plain.unload_lora_weights()
    return tidy_progress(plain)


def _add_adapter(model: Any, rank: int, seed: int) -> tuple[dict[str, Any], torch.nn.Module]:
    """Return the adapted layers by name, and their pairs of matrices as a module of its own."""
    from peft import LoraConfig

    # Frozen through new Parameters, since the old ones are also the caller's.
    for module in model.modules():
        for key, weight in module.named_parameters(recurse=False):
            if weight.requires_grad:
                setattr(module, key, torch.nn.Parameter(weight.detach(), requires_grad=False))
    linear = [path for path, one in model.named_modules() if isinstance(one, torch.nn.Linear)]
    targets = [path for path in linear if "transformer_blocks." in path] + ["context_embedder"]
    state = torch.get_rng_state()
    torch.default_generator.manual_seed(seed)  # peft draws the first matrices on the CPU
    model.add_adapter(LoraConfig(r=rank, lora_alpha=rank, target_modules=targets))
    torch.set_rng_state(state)
    if model.inner_dim > 1024:  # a large model's activations would not fit beside it
        model.enable_gradient_checkpointing()
    layers = {path: model.get_submodule(path) for path in targets}
    pairs = [[one.lora_A["default"], one.lora_B["default"]] for one in layers.values()]
    return layers, torch.nn.ModuleList(map(torch.nn.ModuleList, pairs))


def _batch(
    examples: Examples, model: Any, guidance: float, count: int, dropout: float, rng: Any
) -> tuple[dict[str, Any], torch.Tensor]:
    """Return the transformer's inputs for some noised examples, and the velocity to the noise."""
    chosen = torch.randint(len(examples.latents), (count,), generator=rng)
    clean = examples.latents[chosen]
    noise = torch.randn(clean.shape, generator=rng)
    # Logit-normal, and shifted to high noise, where the subject and the layout are settled.
    sigma = (torch.randn(count, generator=rng) + 0.75).sigmoid()
    text = torch.where(torch.rand(count, generator=rng) < dropout, -1, chosen)
    clean, noise, sigma, text = (one[own_rows(count)] for one in (clean, noise, sigma, text))

    _, rows, columns, _ = clean.shape
    inputs = {
        "hidden_states": torch.lerp(clean, noise, sigma.view(-1, 1, 1, 1)).flatten(1, 2),
        "encoder_hidden_states": examples.states[text],
        "pooled_projections": examples.pooled[text],
        "timestep": sigma,
        "txt_ids": torch.zeros(examples.states.shape[1], 3),
        "img_ids": torch.cartesian_prod(*map(torch.arange, (1, rows, columns))),
    }
    if model.config.guidance_embeds:
        inputs["guidance"] = torch.full_like(sigma, guidance)
    inputs = {key: value.to(model.device, model.dtype) for key, value in inputs.items()}
    return inputs, (noise - clean).flatten(1, 2).to(model.device)


def _activate(pipe: Any, lora: Lora, name: str) -> None:
    if others := [one for one in pipe.get_active_adapters() if one != name]:
        warnings.warn(
            f"The LoRA was trained without {', '.join(map(repr, others))}, which is now turned "
            "off. pipe.set_adapters turns on several at once.",
            stacklevel=3,
        )
    if any(name in names for names in pipe.get_list_adapters().values()):
        pipe.delete_adapters(name)
    pipe.load_lora_weights(dict(lora.weights), adapter_name=name)
    pipe.set_adapters(name)
    pipe.enable_lora()
