"""What `convert` finds in models with unusual couplings, and how it meets a share."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastsb
from fastsb._structure import open_attention, outputs_of
from fastsb.training import CategoricalLikelihood, GaussianLikelihood, fit

X = torch.randn(64, 6, 16, generator=torch.Generator().manual_seed(0))


class Around(nn.Module):
    """Applies `middle(self, h)` between two linear layers."""

    def __init__(self, made, read, middle, **attributes):
        super().__init__()
        self.first, self.last, self.middle = nn.Linear(16, made), nn.Linear(read, 3), middle
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.last(self.middle(self, self.first(x)))


def swiglu(_, h):
    gate, value = h.chunk(2, -1)
    return F.silu(gate) * value


def grouped_queries(self, h):
    q, k, v = (
        t.unflatten(-1, (-1, 4)).transpose(1, 2) for t in h.split([self.q, self.kv, self.kv], -1)
    )
    q = q + torch.cat([-q[..., 2:], q[..., :2]], -1)
    return F.scaled_dot_product_attention(q, k, v, enable_gqa=True).transpose(1, 2).flatten(2)


def biased_heads(self, h):
    q, k, v = h.view(*h.shape[:2], self.count, 3, -1).permute(3, 0, 2, 1, 4)
    return ((q @ k.mT + self.slopes[:, None, None]).softmax(-1) @ v).transpose(1, 2).flatten(2)


def rotary_heads(self, h):
    """Normalise each head's queries and keys, and turn them by a product with a buffer."""
    q, k, v = h.view(*h.shape[:2], self.count, 3, -1).permute(3, 0, 2, 1, 4)
    angles = (self.rotary.frequencies[:, None] @ torch.arange(h.shape[1]).float()[None]).T
    q, k = (F.rms_norm(t, [4]) * torch.cat([angles, angles], -1).cos() for t in (q, k))
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


def rotary():
    (holder := nn.Module()).register_buffer("frequencies", torch.tensor([1.0, 0.1]))
    return holder


def scaled(self, h):
    return F.relu(h, inplace=True) * self.gain


CASES = {
    "SwiGLU": (lambda: Around(24, 12, swiglu), "channels", 12),
    "GLU": (lambda: Around(24, 12, lambda _, h: F.glu(h)), "channels", 12),
    "a bare parameter": (
        lambda: Around(12, 12, scaled, gain=nn.Parameter(torch.rand(12))),
        "channels",
        12,
    ),
    "a size in an attribute": (
        lambda: Around(12, 12, lambda s, h: h.view(-1, 6, s.n), n=12),
        "channels",
        12,
    ),
    "flipped channels": (lambda: Around(12, 12, lambda _, h: h.flip(2)), "channels", 12),
    "grouped queries": (lambda: Around(48, 24, grouped_queries, q=24, kv=12), "heads", 3),
    "rotary heads": (lambda: Around(60, 20, rotary_heads, count=5, rotary=rotary()), "heads", 5),
    "heads with a bias": (
        lambda: Around(45, 15, biased_heads, count=5, slopes=nn.Parameter(torch.rand(5))),
        "heads",
        5,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_units_follow_from_what_the_model_computes(case, tmp_path):
    build, kind, size = CASES[case]
    gated = fastsb.convert(build(), X, max_flops=0.7)
    assert [(group.kind, group.size) for group in gated.gates.groups] == [(kind, size)]
    fit(gated, GaussianLikelihood(), X, X[..., :3], epochs=3, batch_size=16)
    fastsb.save(small := fastsb.compress(gated), tmp_path / "small")
    assert 0.7 - 1 / size < small.report.flops_kept <= 0.7
    torch.testing.assert_close(fastsb.load(tmp_path / "small", into=build())(X), gated(X))


class Auxiliary(Around):
    def forward(self, x):
        h = self.first(x).relu()
        return self.last(h) + self.extra(h) if self.training else self.last(h)


def test_a_layer_that_runs_only_in_training_keeps_fitting():
    gated = fastsb.convert(Auxiliary(12, 12, None, extra=nn.Linear(12, 3)), X, max_flops=0.5)
    fit(gated, GaussianLikelihood(), X, X[..., :3], epochs=3)
    assert fastsb.compress(gated).train()(X).shape == (64, 6, 3)


def test_an_lstm_has_nothing_to_gate():
    with pytest.raises(ValueError, match="the LSTM has nothing to gate"):
        fastsb.convert(nn.LSTM(16, 8, batch_first=True), X)


def test_a_hook_that_no_file_could_hold_is_refused_before_the_training():
    model = Around(24, 12, swiglu)
    model.first.register_forward_hook(lambda _, __, out: 2 * out)
    with pytest.raises(TypeError, match="the Linear at first has a forward hook"):
        fastsb.convert(model, X)


def test_a_model_that_torch_cannot_export_is_named_with_the_cause(tmp_path):
    model = Around(12, 12, lambda _, h: h if h.sum() > 0 else -h)
    with pytest.raises(RuntimeError, match=r"torch cannot export the Around to ONNX \(\w+: ") as e:
        fastsb.export_onnx(model, tmp_path / "model.onnx", X)
    assert len(str(e.value)) < 600


@pytest.mark.parametrize(
    "options", [{}, {"batch_first": True}, {"kdim": 8, "vdim": 8, "bias": False}]
)
@pytest.mark.parametrize("need_weights", [False, True])
def test_an_attention_that_can_lose_heads_computes_what_torchs_does(options, need_weights):
    stock, x = nn.MultiheadAttention(16, 4, **options).eval(), X[:6]
    open_attention(opened := copy.deepcopy(stock))
    memory, blocked = (
        x[..., : stock.kdim] if "kdim" in options else x,
        torch.ones(6, 6).bool().triu(1),
    )
    masks = (
        {"attn_mask": blocked},
        {"key_padding_mask": blocked},
        {"attn_mask": torch.randn(24, 6, 6)},
    )
    for mask in masks:
        inputs = {"query": x, "key": memory, "value": memory, "need_weights": need_weights} | mask
        torch.testing.assert_close(opened(**inputs), stock(**inputs))
    torch.testing.assert_close(
        *(outputs_of(m, (x[0], memory[0], memory[0])) for m in (opened, stock))
    )


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.branch = nn.Sequential(
            nn.LayerNorm(16), nn.Linear(16, 24), nn.GELU(), nn.Linear(24, 16)
        )

    def forward(self, h):
        return h + self.branch(h)


def blocks():
    return nn.Sequential(*(Block() for _ in range(6)), nn.Linear(16, 3))


@pytest.mark.parametrize("steps", [1, 7, 60])
@pytest.mark.parametrize(("width", "least"), [(False, 0.66), (True, 0.69)])
def test_a_share_is_met_from_below_however_short_the_run(steps, width, least):
    gated = fastsb.convert(blocks(), X[:, 0], max_flops=0.7, width=width)
    fit(gated, CategoricalLikelihood(), X[:, 0], X[:, 0, :3].argmax(1), epochs=steps, seed=0)
    assert least < fastsb.compress(gated, timing=False).report.flops_kept <= 0.7


def test_a_loop_that_ends_before_its_first_stage_still_meets_the_share():
    gated = fastsb.convert(blocks(), X[:, 0], max_flops=0.7).train()
    gated(X[:, 0]).square().mean().backward()
    assert 0.69 < fastsb.compress(gated, timing=False).report.flops_kept <= 0.7


@pytest.mark.parametrize(
    ("parts", "scale", "kl_once"), [(4, 1, False), (1, 512, False), (4, 512, True)]
)
def test_the_scale_of_the_loss_does_not_change_the_evidence(parts, scale, kl_once):
    model, totals = blocks(), []
    for own_parts, own_scale in ((1, 1), (parts, scale)):
        gated = fastsb.convert(model, X[:, 0]).train()
        for rows in X[:, 0].chunk(own_parts):
            kl = 0 if kl_once else fastsb.kl_loss(gated, 64)
            (own_scale * (gated(rows).square().mean() + kl) / own_parts).backward()
        if kl_once:
            (own_scale * fastsb.kl_loss(gated, 64)).backward()
        totals.append(gated.gates.total.item())
    assert totals[1] == pytest.approx(totals[0], rel=0.05)
