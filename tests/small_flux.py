"""Small Flux pipelines with random weights, built as the real ones are."""

import string

import torch
from diffusers import (
    AutoencoderKL,
    FlowMatchEulerDiscreteScheduler,
    FluxPipeline,
    FluxTransformer2DModel,
)
from transformers import (
    CLIPTextConfig,
    CLIPTextModel,
    CLIPTokenizer,
    T5Config,
    T5EncoderModel,
    T5Tokenizer,
)


def small_flux(kind, head_size=8):
    torch.manual_seed(0)
    is_dev, letters = kind == "dev", string.ascii_lowercase
    words = [*letters, *(letter + "</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    pieces = ["<pad>", "</s>", "<unk>", "▁", *letters]
    clip = CLIPTextConfig(
        vocab_size=len(words),
        hidden_size=8,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        bos_token_id=0,
        eos_token_id=2,
        pad_token_id=1,
    )
    t5 = T5Config(
        vocab_size=len(pieces),
        d_model=16,
        d_kv=4,
        d_ff=16,
        num_layers=1,
        num_heads=4,
        feed_forward_proj="gated-gelu",
    )
    return FluxPipeline(
        scheduler=FlowMatchEulerDiscreteScheduler(
            shift=3.0 if is_dev else 1.0, use_dynamic_shifting=is_dev
        ),
        vae=AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * 4,
            up_block_types=["UpDecoderBlock2D"] * 4,
            block_out_channels=[4] * 4,
            layers_per_block=1,
            norm_num_groups=2,
            latent_channels=16,
            scaling_factor=0.3611,
            shift_factor=0.1159,
            use_quant_conv=False,
            use_post_quant_conv=False,
        ).eval(),
        text_encoder=CLIPTextModel(clip).eval(),
        tokenizer=CLIPTokenizer(
            vocab={w: n for n, w in enumerate(words)}, merges=[], model_max_length=77
        ),
        text_encoder_2=T5EncoderModel(t5).eval(),
        tokenizer_2=T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0),
        transformer=FluxTransformer2DModel(
            num_layers=1,
            num_single_layers=1,
            num_attention_heads=4,
            attention_head_dim=head_size,
            axes_dims_rope=(2, 2, head_size - 4),
            joint_attention_dim=16,
            pooled_projection_dim=8,
            guidance_embeds=is_dev,
        ).eval(),
    )


def random_lora(pipe, *layers):
    """Return a LoRA of rank 2 for these layers of the first block."""
    generator, lora = torch.Generator().manual_seed(1), {}
    for name in (f"transformer_blocks.0.{layer}" for layer in layers):
        outputs, inputs = pipe.transformer.get_submodule(name).weight.shape
        for half, shape in {"A": (2, inputs), "B": (outputs, 2)}.items():
            lora[f"transformer.{name}.lora_{half}.weight"] = 0.3 * torch.randn(
                shape, generator=generator
            )
    return lora
