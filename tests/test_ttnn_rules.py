"""Each rule against torch, wherever ttnn runs; and that the plan, port and generator agree."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from ditlab import tenstorrent
from support import needs_ttnn

pytestmark = needs_ttnn


class Around(nn.Module):
    """Applies a function to a feature map that is on the chip, and channels-last."""

    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.function = nn.Conv2d(8, 8, 1), function

    def forward(self, x):
        return self.function(self.conv(x))


def with_statistics(norm):
    for tensor in (norm.running_mean, norm.running_var, norm.weight, norm.bias):
        tensor.data = torch.linspace(0.5, 2, len(tensor))
    return norm.eval()


def shared_product(x):
    product = x * x.sigmoid()
    return (product + x).relu() - product


def shared_sum(x):
    total = x + x.tanh()
    return total.relu() + total


def in_place(x):
    view = x.flatten(2)
    x.mul_(2).relu_()
    return view + 1


def attend(x, **options):
    heads = x.reshape(2, 2, 6, 32)
    return F.scaled_dot_product_attention(heads, 2 * heads.tanh(), heads.cos(), **options)


ONES, RAMP = torch.ones(6, 6), torch.linspace(-1, 1, 64).view(8, 8)
PORTED = {
    "views": lambda x: x.transpose(1, 3).flatten(1, 2).unsqueeze(0).permute(3, 0, 2, 1).tanh(),
    "slices": lambda x: x[1:, 2:7, -1, ::2] + x.chunk(2, 1)[1][0, 0, 0, :4],
    "joins": lambda x: torch.stack([*torch.cat([x, -x], 1).split([10, 6], 1)[0].unbind(0)], -1),
    "pad": lambda x: F.pad(x, (0, 1, 2, 0), value=0.5),
    "expand": lambda x: x[:, :1].expand(-1, 3, -1, -1),
    "repeat": lambda x: x[0].repeat(2, 1, 1, 2) + x.repeat_interleave(2, dim=3),
    "torch's own layer": nn.Sequential(nn.Flatten(2), nn.TransformerEncoderLayer(48, 2, 32).eval()),
    "broadcast": lambda x: x[:, :, :1] * x[:, :1] + x[0, 0, 0],
    "scalars": lambda x: (1 - x) / 3 + 2 / (x * x + 1) + x**3,
    "min and max": lambda x: torch.min(x, x.sin()) + torch.max(x, x.cos()) + x.clamp(min=0.1),
    "where": lambda x: torch.where(x > 0, x, 0.1 * x).masked_fill(RAMP[:6] > 0, 2.0),
    "activations": lambda x: F.gelu(x) + F.leaky_relu(x, 0.2) + F.hardswish(x) + F.relu6(x),
    "reductions": lambda x: x.mean((0, 2)) + x.sum(2)[0] + x.amax(2)[1] + x.mean(),
    "softmax": lambda x: (3 * x).softmax(1),
    "layer norm": nn.LayerNorm([6, 8]),
    "rms norm": nn.RMSNorm(8),
    "group norm": nn.GroupNorm(2, 8),
    "batch norm": with_statistics(nn.BatchNorm2d(8)),
    "matmuls": lambda x: (
        (x @ x[0].mT).sum(-1, keepdim=True) + (x @ RAMP) + (x @ RAMP[0])[..., None]
    ),
    "einsum": lambda x: torch.einsum("nchw,ndhw->ncd", x, x),
    "parts of a linear": nn.Sequential(nn.Linear(8, 16), nn.GLU()),
    "attention": attend,
    "causal": lambda x: attend(x, is_causal=True, scale=0.3),
    "masked": lambda x: attend(x, attn_mask=ONES.triu().bool()),
    "convolution": nn.Conv2d(8, 16, (3, 1), stride=2, padding=(2, 0), dilation=(2, 1), bias=False),
    "depthwise": nn.Conv2d(8, 8, 3, padding="same", groups=8),
    "pools": lambda x: F.max_pool2d(x, 3, 2, 1) + F.avg_pool2d(x, 2) + F.adaptive_avg_pool2d(x, 1),
    "upsample": nn.Upsample(scale_factor=2),
    "gather": lambda x: x[:, torch.tensor([5, 0, 0])].tanh(),
    "shared product": shared_product,
    "shared sum": shared_sum,
    "in place": in_place,
    "like": lambda x: x + torch.ones_like(x) - (RAMP[:6] > 0).type_as(x),
}
# Name: the function, and what its refusal says.
REFUSED = {
    "bicubic": (nn.Upsample(scale_factor=2, mode="bicubic"), "upsample_bicubic2d"),
    "fraction": (nn.Upsample(scale_factor=1.5), "a fractional scale"),
    "alpha": (lambda x: torch.add(x, x, alpha=2), "alpha=2"),
    "floor": (lambda x: torch.div(x, 2, rounding_mode="floor"), "rounding_mode='floor'"),
    "ceil": (nn.MaxPool2d(3, 2, ceil_mode=True), "ceil_mode=True"),
    "reflect": (lambda x: F.pad(x, (1, 1, 1, 1), mode="reflect"), "mode='reflect'"),
    "cast": (lambda x: x.long(), "torch.int64"),
    "dropout": (lambda x: F.dropout(x, training=True), "train=True"),
    "values": (lambda x: x if x.sum() > 0 else -x, "could not follow"),
    "mask": (lambda x: x[x > 0], "depends on the values"),
}


def example():
    return torch.randn(2, 8, 6, 8, generator=torch.manual_seed(1))


def statuses(model):
    return set(tenstorrent.plan(tenstorrent.trace(model, example())).status)


@pytest.mark.parametrize("name", PORTED)
@torch.no_grad()
def test_a_rule_agrees_with_torch_and_the_plan_says_so(ttnn_session, name):
    model = Around(PORTED[name])
    found, expected = tenstorrent.to_ttnn(model, ttnn_session)(example()), model(example())
    assert found.shape == expected.shape and (found - expected).norm() < 0.03 * expected.norm()
    assert statuses(model) == {"ported"}


@pytest.mark.parametrize("name", REFUSED)
def test_the_port_the_generator_and_the_plan_refuse_alike(name):
    function, words = REFUSED[name]
    model = Around(function)
    with tenstorrent.open_session(card=False) as session, pytest.raises(ValueError, match=words):
        tenstorrent.to_ttnn(model, session)(example())
    with pytest.raises(ValueError, match=words):
        tenstorrent.codegen(model, example())
    assert any(status.startswith("refused") for status in statuses(model))


def test_a_reader_adds_a_rule(monkeypatch):
    model = Around(nn.ELU(alpha=0.5))
    assert statuses(model) == {"ported", "refused: no rule"}
    monkeypatch.setitem(tenstorrent.RULES, "elu", lambda tt, x, alpha: tt.elu(x, alpha=alpha))
    assert statuses(model) == {"ported"} and "tt.elu(" in tenstorrent.codegen(model, example())
    with tenstorrent.open_session(card=False) as session:
        found = tenstorrent.to_ttnn(model, session)(example())
    torch.testing.assert_close(found, model(example()), atol=0.03, rtol=0.02)
