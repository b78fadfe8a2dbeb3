"""The VAEs' decoders in ttnn.

A feature map is one picture's (1, 1, pixels, channels), which is how ttnn's convolution leaves it.
So each layer is told the map's height and width as well.
"""

import math
from collections.abc import Iterable
from typing import Any, NoReturn

import torch
from diffusers.models.autoencoders.vae import DecoderOutput

from ditlab.tenstorrent.port._layers import (
    Layer,
    Model,
    SelfAttention,
    Target,
    refuse,
    weight_and_bias,
)

type Size = tuple[int, int]


class Conv(Layer):
    def __init__(self, target: Target, source: Any, relu: bool = False) -> None:
        super().__init__(target)
        weight, bias = weight_and_bias(source)
        half = tuple(side // 2 for side in source.kernel_size)
        found = source.stride, source.dilation, source.groups, source.padding, source.padding_mode
        if found != ((1, 1), (1, 1), 1, half, "zeros"):
            refuse(repr(source), "It knows plain convolutions that keep the size.")
        self.shape, self.padding, self.relu = weight.shape, half, relu
        self.on_host = (
            self.session.put(weight, target.weights, on_host=True),
            self.session.put(bias.view(1, 1, 1, -1), on_host=True),
        )
        # ttnn lays the weights out to suit the input, and moves them to the device, at first use.
        self.on_device: dict[Size, Any] = {}

    def __call__(self, x: Any, size: Size) -> Any:
        tt, (outputs, inputs, *kernel) = self.tt, self.shape
        weight, bias = self.on_device.get(size, self.on_host)
        output, *prepared = tt.conv2d(
            input_tensor=x,
            weight_tensor=weight,
            bias_tensor=bias,
            device=self.session.device,
            in_channels=inputs,
            out_channels=outputs,
            batch_size=1,
            input_height=size[0],
            input_width=size[1],
            kernel_size=tuple(kernel),
            padding=self.padding,
            conv_config=tt.Conv2dConfig(
                weights_dtype=getattr(tt, self.target.weights),
                activation=tt.UnaryWithParam(tt.UnaryOpType.RELU) if self.relu else None,
                config_tensors_in_dram=True,  # in L1, they would pile up with each new shape
            ),
            compute_config=self.target.arithmetic(),
            return_weights_and_bias=True,
        )
        if prepared:  # the golden function returns none
            self.on_device[size] = prepared[0]
        return output


class GroupNorm(Layer):
    """`ttnn.group_norm` wants masks and a grid to suit each shape. This works for any."""

    def __init__(self, target: Target, source: Any) -> None:
        super().__init__(target)
        size, put = source.num_channels // source.num_groups, self.session.put
        self.average = put(torch.block_diag(*[torch.ones(size, size) / size] * source.num_groups))
        self.scale, self.shift = put(source.weight[None]), put(source.bias[None])
        self.eps = source.eps

    def group_mean(self, x: Any) -> Any:
        """Average the pixels, and then, with a matmul, each group's channels."""
        by_channel = self.tt.mean(x, dim=-2, keepdim=True)
        exact = Target(self.session, "bfloat16", "HiFi4").arithmetic()
        return self.tt.matmul(by_channel, self.average, compute_kernel_config=exact)

    def __call__(self, x: Any) -> Any:
        tt = self.tt
        centred = tt.subtract(x, self.group_mean(x))
        variance = self.group_mean(tt.square(centred))
        factor = tt.multiply(tt.rsqrt(tt.add(variance, self.eps)), self.scale)
        return tt.add(tt.multiply(centred, factor), self.shift)


class NormAndConv(Layer):
    def __init__(self, target: Target, norm: Any, activation: Any, conv: Any) -> None:
        super().__init__(target)
        for layer, kind in ((norm, torch.nn.GroupNorm), (activation, torch.nn.SiLU)):
            if type(layer) is not kind:
                refuse(f"a decoder with {type(layer).__name__} in place of {kind.__name__}")
        self.norm, self.conv = GroupNorm(target, norm), Conv(target, conv)

    def __call__(self, x: Any, size: Size) -> Any:
        return self.conv(self.tt.silu(self.norm(x)), size)


class Residual(Layer):
    def __init__(self, target: Target, body: list[Layer], skip: Any, relu: bool = False) -> None:
        super().__init__(target)
        self.body = Chain(body)
        self.skip = None if skip is None or type(skip) is torch.nn.Identity else Conv(target, skip)
        self.after = [self.tt.UnaryWithParam(self.tt.UnaryOpType.RELU)] if relu else []

    def __call__(self, x: Any, size: Size) -> Any:
        skipped = self.skip(x, size) if self.skip else x
        return self.tt.add(self.body(x, size), skipped, activations=self.after)


class VAEAttention(Layer):
    """Takes (1, 1, pixels, channels), or (n, pixels, channels)."""

    def __init__(self, target: Target, source: Any) -> None:
        super().__init__(target)
        if not (source.group_norm and source.residual_connection) or source.spatial_norm:
            refuse("this Attention", "It knows the VAE's, with a group norm and a residual.")
        self.norm = GroupNorm(target, source.group_norm)
        self.attention = SelfAttention(target, source)

    def __call__(self, x: Any, size: Size | None = None) -> Any:
        count, *_, pixels, channels = x.shape
        tokens = self.tt.reshape(self.norm(x), (count, pixels, channels))
        return self.tt.add(x, self.tt.reshape(self.attention(tokens), tuple(x.shape)))


class Upsample(Layer):
    zoom = 2

    def __call__(self, x: Any, size: Size) -> Any:
        tt, channels = self.tt, x.shape[-1]
        rows = tt.reshape(tt.to_layout(x, tt.ROW_MAJOR_LAYOUT), (1, *size, channels))
        larger = tt.upsample(rows, self.zoom)
        flat = tt.reshape(larger, (1, 1, self.zoom**2 * math.prod(size), channels))
        return tt.to_layout(flat, tt.TILE_LAYOUT)


class Chain(list[Any]):
    def __call__(self, x: Any, size: Size) -> Any:
        for layer in self:
            x, zoom = layer(x, size), getattr(layer, "zoom", 1)
            size = zoom * size[0], zoom * size[1]
        return x


def _layers(target: Target, sources: Iterable[Any]) -> list[Layer]:
    """Port layers that run one after another. A ReLU goes into the convolution before it."""
    ported: list[Layer] = []
    for source in (one for one in sources if one is not None):
        if type(source) is torch.nn.ReLU and ported and isinstance(ported[-1], Conv):
            ported[-1].relu = True
        else:
            ported += _port(target, source)
    return ported


def _port(target: Target, source: Any) -> list[Layer]:
    if isinstance(source, torch.nn.Conv2d):
        return [Conv(target, source)]
    match type(source).__name__:
        case "ResnetBlock2D":
            first = NormAndConv(target, source.norm1, source.nonlinearity, source.conv1)
            second = NormAndConv(target, source.norm2, source.nonlinearity, source.conv2)
            return [Residual(target, [first, second], source.conv_shortcut)]
        case "AutoencoderTinyBlock":
            return [Residual(target, _layers(target, source.conv), source.skip, relu=True)]
        case "Attention":
            return [VAEAttention(target, source)]
        case "UNetMidBlock2D":
            return _layers(target, [source.resnets[0], *source.attentions, source.resnets[1]])
        case "UpDecoderBlock2D":
            return _layers(target, [*source.resnets, *(source.upsamplers or ())])
        case "Upsample2D":
            return [Upsample(target), Conv(target, source.conv)]
        case "Upsample" if (source.mode, source.scale_factor) == ("nearest", 2):
            return [Upsample(target)]
    refuse(f"a decoder with {type(source).__name__}({source.extra_repr()})")


class Decoder(Model):
    """The decoder of an AutoencoderKL."""

    def __init__(self, target: Target, source: Any) -> None:
        super().__init__(target, source)
        if source.use_tiling:
            refuse("tiled decoding", "Call vae.disable_tiling() first.")
        self.layers = Chain(self.port(source))

    def port(self, source: Any) -> list[Layer]:
        target, decoder = self.target, source.decoder
        body = [source.post_quant_conv, decoder.conv_in, decoder.mid_block, *decoder.up_blocks]
        last = NormAndConv(target, decoder.conv_norm_out, decoder.conv_act, decoder.conv_out)
        return [*_layers(target, body), last]

    def __call__(self, x: Any, size: Size) -> Any:
        """Decode one latent that is on the device, as (1, 1, pixels, channels)."""
        return self.layers(x, size)

    def decode(self, latents: torch.Tensor, return_dict: bool = True) -> Any:
        channels, (height, width) = self.config.latent_channels, latents.shape[-2:]
        if latents.ndim != 4 or latents.shape[1] != channels:
            shape = tuple(latents.shape)
            raise ValueError(
                f"This VAE decodes latents of shape (n, {channels}, h, w), not {shape}."
            )
        zoom, pictures = math.prod(getattr(layer, "zoom", 1) for layer in self.layers), []
        for latent in latents:
            flat = self.session.put(latent.flatten(1).T[None, None])
            pixels = self.session.get(self(flat, (height, width)))
            pictures.append(pixels.reshape(zoom * height, zoom * width, -1).movedim(-1, 0))
        output = torch.stack(pictures)
        return DecoderOutput(output) if return_dict else (output,)

    def encode(self, *_: Any, **__: Any) -> NoReturn:
        refuse("a VAE's encoder", "Encode with the original.")


class TinyDecoder(Decoder):
    """The decoder of an AutoencoderTiny."""

    def port(self, source: Any) -> list[Layer]:
        return _layers(self.target, source.decoder.layers)

    def __call__(self, x: Any, size: Size) -> Any:
        tt = self.tt
        clamped = tt.multiply(tt.tanh(tt.multiply(x, 1 / 3)), 3.0)
        return tt.subtract(tt.multiply(self.layers(clamped, size), 2.0), 1.0)
