"""The SB-LWTA layers and networks."""

import copy
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import fastsb
import fastsb.functional as SF
from fastsb import _compat
from fastsb._structure._flops import counting_flops
from fastsb.functional import _torch_layers
from fastsb.nn import LWTAConv2d, LWTALinear, set_gates
from tests.helpers import assert_matches_reference, evaluate


def small_net(**options):
    return nn.Sequential(
        LWTAConv2d(2, 6, 3, 3, padding=1, **options),
        nn.Flatten(),
        LWTALinear(6 * 16, 8),
        LWTALinear(8, 5, 1, relu=True),
        LWTALinear(5, 3, 1),
    )


def gradients(net, x, run=None):
    torch.manual_seed(1)
    loss = (run or net)(x).square().mean() + fastsb.kl_loss(net, 100)
    return [loss, *torch.autograd.grad(loss, list(net.parameters()))]


def close(ours, theirs):
    return all(
        torch.allclose(a, b, rtol=1e-3, atol=1e-5) for a, b in zip(ours, theirs, strict=True)
    )


each_conv = pytest.mark.parametrize("options", [{}, {"pooled": True, "norm": True}], ids=str)


@each_conv
def test_the_backends_agree_draw_for_draw(options):
    net, x = small_net(**options), torch.randn(7, 2, 4, 4)
    net[0].winner_kl_weight = net[2].winner_kl_weight = 0.3
    ours = gradients(net, x)
    with fastsb.backend("reference"):
        assert close(ours, gradients(net, x))
    assert all(grad.any() for grad in ours)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="no oneDNN")
def test_a_layer_large_enough_for_onednn(bias, monkeypatch):
    monkeypatch.setattr(_torch_layers, "_ONEDNN", _compat.onednn_linear)  # on any CPU
    net, x = nn.Sequential(nn.Linear(3, 259), LWTALinear(259, 134, bias=bias)), torch.randn(131, 3)
    ours = gradients(net, x)
    with fastsb.backend("reference"):
        assert close(ours, gradients(net, x))


@pytest.mark.parametrize("shape", [(131, 259, 134), (17, 601, 531), (2100, 290, 7), (5000, 3, 301)])
def test_a_layer_large_enough_for_the_own_product(isa, shape, monkeypatch):
    monkeypatch.setattr(_torch_layers, "_ONEDNN", None)
    monkeypatch.setattr(_torch_layers, "_serves", _torch_layers.on_cpu_kernels)  # on any CPU
    rows, inputs, outputs = shape
    tensors = torch.randn(rows, inputs), torch.randn(outputs, inputs), torch.randn(outputs)
    assert_matches_reference(_torch_layers.linear, tensors, trials=2)
    torch.set_num_threads(1)
    alone = evaluate(_torch_layers.linear, tensors)
    torch.set_num_threads(3)
    assert all(map(torch.equal, evaluate(_torch_layers.linear, tensors)[:3], alone))


def test_prediction_uses_expected_weights_and_the_largest_unit():
    layer, x = LWTALinear(2, 4, threshold=0.2, bias=False).eval(), torch.tensor([1.0, 10])
    layer.weight.data = torch.tensor([[2.0, 1], [4, 1], [2, 4], [2, 2]])
    layer.gate_logits.data = torch.tensor([[0.5, 0.1], [1, 0.25]]).logit()
    assert layer(x).tolist() == pytest.approx([0, 2, 12, 0])
    layer.gates = False
    assert layer(x).tolist() == [0, 14, 42, 0]


@each_conv
@pytest.mark.parametrize("training", [False, True])
def test_a_closed_block_gives_zeros_and_an_open_one_a_convolution(options, training):
    layer, x = LWTAConv2d(2, 2, (3, 1), 1, stride=2, **options), torch.randn(5, 2, 7, 4)
    layer.gate_logits.data = torch.tensor([-200.0, 200])
    layer.log_std.data.fill_(-50)
    layer.bias.data.fill_(1)
    y, expected = layer.train(training)(x), F.conv2d(x, layer.weight, stride=2)
    if layer.norm:
        expected = nn.BatchNorm2d(2).train(training)(expected)
    assert not y[:, 0].any()
    assert torch.allclose(y[:, 1], expected[:, 1] + 1, atol=1e-5)


def test_the_kl_of_a_hand_computed_case():
    layer = LWTALinear(1, 2, weighted_kl=False, gates=False)
    layer.weight.data.fill_(2)
    layer.log_std.data.zero_()
    assert fastsb.kl_loss(layer, 8).item() == pytest.approx(4 / 8)
    layer.gates = True
    layer.gate_logits.data.zero_()
    for weighted, weights in [(False, 4), (True, 2)]:
        layer.weighted_kl = weighted
        torch.manual_seed(3)
        log_probs = SF.kumaraswamy_sticks(torch.zeros(1), torch.zeros(1)).log_probs
        torch.manual_seed(3)
        expected = weights - math.log(2) - log_probs.mean().item()  # the stick is at its prior
        assert fastsb.kl_loss(layer, 8).item() == pytest.approx(expected / 8)


def test_the_winners_kl_adds_its_gradient_whatever_the_loss(backend):
    layer, x = LWTALinear(3, 6, 3, gates=False), torch.randn(2, 5, 3)
    layer.log_std.data.fill_(-50)
    assert not torch.autograd.grad(0 * layer(x).sum(), layer.weight)[0].any()
    layer.winner_kl_weight = 0.25
    (added,) = torch.autograd.grad(0 * layer(x).relu_().sum(), layer.weight)
    log_q = F.linear(x, layer.weight).view(10, 2, 3).log_softmax(2)
    kl = (log_q.exp() * (log_q + math.log(3))).sum() / 10
    assert torch.allclose(added, torch.autograd.grad(0.25 * kl, layer.weight)[0], atol=1e-6)
    assert layer.winner_kl.item() == pytest.approx(kl.item(), rel=1e-5)


def test_gates_can_be_switched_on_later_and_a_state_dict_remembers():
    net, x = small_net(), torch.randn(7, 2, 4, 4)
    set_gates(net, False)
    (net(x).sum() + fastsb.kl_loss(net, 10)).backward()
    assert all((p.grad is not None) == p.requires_grad for p in net.parameters())
    assert not net[0].gate_logits.requires_grad
    other = small_net()
    other.load_state_dict(net.state_dict())
    assert torch.equal(other.eval()(x), net.eval()(x))
    set_gates(net)
    assert all(grad.any() for grad in gradients(net.train(), x))


def test_annealing_does_not_recompile():
    net, x = small_net(), torch.randn(7, 2, 4, 4)
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(net, backend=counter, fullgraph=True)
    for value in (1.0, 0.7, 0.5):
        net[0].temperature = net[2].temperature = net[2].winner_kl_weight = value
        assert close(gradients(net, x, compiled), gradients(net, x))
    assert counter.frame_count == 1


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_keeps_the_draws(reentrant):
    net, x = small_net(), torch.randn(7, 2, 4, 4, requires_grad=True)
    net[2].winner_kl_weight = 0.5
    expected = gradients(net, x)[1:]
    torch.manual_seed(1)
    y = checkpoint(net, x, use_reentrant=reentrant)
    (y.square().mean() + fastsb.kl_loss(net, 100)).backward()
    assert close([p.grad for p in net.parameters()], expected)


def test_annealing_between_the_passes_changes_no_gradient():
    net, x = small_net(), torch.randn(7, 2, 4, 4)

    def run(x):
        y = net(x)
        net[0].temperature = net[2].temperature = net[2].winner_kl_weight = 0.2
        return y

    expected = gradients(net, x)
    assert all(map(torch.equal, gradients(net, x, run), expected))


def test_the_kl_can_be_scaled_and_differentiated_twice_over():
    layer = LWTALinear(3, 4)
    kl = fastsb.kl_loss(layer, 5)
    once = [g.clone() for g in torch.autograd.grad(kl, layer.posterior(), retain_graph=True)]
    for scale in (1, 1, 3):
        (scale * kl).backward(retain_graph=True)
    torch.testing.assert_close([p.grad for p in layer.posterior()], [5 * g for g in once])


def test_copies_after_a_backward_pass():
    net, x = small_net(), torch.randn(7, 2, 4, 4)
    net[0].temperature = net[0].winner_kl_weight = 0.3
    expected = gradients(net, x)
    for other in (copy.deepcopy(net), pickle.loads(pickle.dumps(net))):
        assert all(map(torch.equal, gradients(other, x), expected))


def test_second_derivatives_and_per_row_gradients():
    layer, x = LWTALinear(3, 4), torch.randn(5, 3, requires_grad=True)
    layer.winner_kl_weight = 0.1

    def curvature():
        torch.manual_seed(1)
        loss = layer(x).square().sum() + fastsb.kl_loss(layer, 1)
        first = torch.autograd.grad(loss, list(layer.parameters()), create_graph=True)
        return torch.autograd.grad(sum(g.square().sum() for g in first), list(layer.parameters()))

    ours = curvature()
    with fastsb.backend("reference"):
        assert close(ours, curvature())
    rows = torch.vmap(torch.func.grad(lambda row: layer(row).sum()), randomness="same")(x.detach())
    assert rows.shape == x.shape


@each_conv
def test_autocast_and_other_dtypes(options):
    net, x = small_net(**options), torch.randn(7, 2, 4, 4)
    with torch.autocast("cpu", torch.bfloat16):
        results = gradients(net, x)
    assert all(t.dtype is torch.float32 and t.isfinite().all() for t in results)
    for dtype in (torch.float64, torch.bfloat16):
        assert net.to(dtype)(x.to(dtype)).dtype is dtype
        assert fastsb.kl_loss(net, 1).dtype.itemsize >= 4


def test_summary():
    layer = LWTALinear(2, 6)
    layer.gate_logits.data = torch.tensor([[1, 1], [0.4, 0.1], [0, 0.5 + 1e-3]]).logit()
    shown = "layer: 2 of 3 blocks, 6 of 12 weights\nlive parameters: 12 of 18"
    assert str(fastsb.summary(layer)) == shown


def test_the_custom_ops():
    def learned(*shape):
        return torch.randn(shape, requires_grad=True)

    posterior, noise = (
        (learned(4, 3), learned(4, 3), learned(2, 3)),
        (torch.tensor(0.6), torch.tensor(5)),
    )
    for name, arguments in {
        "gated_weights": (*posterior, *noise, False),
        "gated_kl": (*posterior, learned(2, 2), True, 0.5),
        "compete": (learned(5, 2, 3), noise[0], torch.tensor(0.0), noise[1], True, 5),
        "layer_kl": (*posterior, learned(2), learned(2), noise[1], True, 1.0, 0.5),
        "winners": (learned(5, 2, 3),),
        "kumaraswamy": (learned(3), learned(3), noise[1], 1.0),
    }.items():
        results = torch.library.opcheck(getattr(torch.ops.fastsb, name).default, arguments)
        assert set(results.values()) == {"SUCCESS"}


def test_a_layer_made_on_the_meta_device():
    layer = LWTALinear(3, 4, temperature=0.3, device="meta")
    layer.to_empty(device="cpu").reset_parameters()
    assert layer(torch.ones(3)).isfinite().all()


def test_posterior_samples_do_not_depend_on_the_batch():
    net, x = small_net(), torch.randn(9, 2, 4, 4)
    draws = fastsb.sample(net, x, 3, seed=0)
    assert not torch.equal(draws[0], draws[1])
    assert torch.allclose(
        fastsb.sample(net, x.flip(0), 3, seed=0, chunk_size=2).flip(1), draws, atol=1e-6
    )


@pytest.mark.parametrize(
    ("name", "shape", "weights"),
    [
        ("LeNet300", (1, 28, 28), 266_200),
        ("LeNet5", (1, 28, 28), 430_500),
        ("CifarNet", (3, 32, 32), 1_755_712),
        ("VGG", (3, 32, 32), 14_977_728),
    ],
)
def test_the_networks(name, shape, weights):
    make = getattr(fastsb.models, name)
    sizes = [p.numel() for key, p in make(device="meta").named_parameters() if "weight" in key]
    assert sum(sizes) == weights
    for competitors in (1, 3):
        model = make(competitors=competitors, **{"width": 4} if name == "VGG" else {})
        assert model(torch.randn(3, *shape), num_samples=2).shape == (2, 3, 10)
    with pytest.raises(ValueError, match=r"x must have shape \(rows, "):
        model(torch.randn(3, 5))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: LWTALinear(3, 5), "multiple of competitors=2, got 5"),
        (lambda: LWTALinear(3, 4, relu=True), "needs competitors=1"),
        (lambda: LWTALinear(3, 4, threshold=1), "threshold must be"),
        (lambda: LWTALinear(3, 4)(torch.zeros(2, 4)), "3 features"),
        (lambda: LWTAConv2d(3, 4, 3)(torch.zeros(2, 4, 5, 5)), r"\(images, 3, H, W\)"),
        (lambda: LWTAConv2d(3, 4, 3, stride=2, padding="same"), "needs stride=1"),
        (lambda: setattr(LWTALinear(3, 4), "temperature", 0), "temperature must be positive"),
        (lambda: set_gates(nn.Linear(3, 4)), "must hold an LWTALinear"),
    ],
)
def test_errors(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_cifarnets_quick_response_norm_is_torchs():
    model, seen = fastsb.models.CifarNet(dtype=torch.float64).eval(), []
    x = (100 * torch.randn(2, 3, 32, 32, dtype=torch.float64)).requires_grad_()
    ours, theirs = model(x), model.layers(x)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(out.sum(), x) for out in (ours, theirs)))
    model.layers[2].register_forward_hook(lambda *_: seen.append(True))
    model(x)
    assert seen == [True]


KERNEL_OPTIONS = [
    {},
    {"competitors": 1, "relu": True, "padding": "same", "bias": False},
    {"competitors": 3, "stride": (2, 1), "padding": (1, 0), "dilation": (1, 2), "gates": False},
]
LAYOUTS = {
    "contiguous": lambda x: x,
    "channels-last": lambda x: x.to(memory_format=torch.channels_last),
    "cropped channels-last": lambda x: x.to(memory_format=torch.channels_last)[:, :, 1:, :-2],
    "transposed": lambda x: x.transpose(2, 3),
}


@pytest.mark.parametrize("options", KERNEL_OPTIONS, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("training", [True, False])
def test_the_convolution_kernel_changes_no_result(monkeypatch, options, layout, channels, training):
    layer, results = LWTAConv2d(channels, 6, 3, **options).train(training), []
    layer.winner_kl_weight = 0.5
    x = LAYOUTS[layout](torch.randn(5, channels, 9, 10)).requires_grad_()
    for suits in (True, False):
        monkeypatch.setattr("fastsb.nn._lwta.suits_convolution_kernel", lambda *_, v=suits: v)
        torch.manual_seed(0)
        out = layer(x)
        leaves = [x, *(parameter for parameter in layer.parameters() if parameter.requires_grad)]
        grads = torch.autograd.grad(out.sin().sum(), leaves, materialize_grads=True)
        results.append([out, out.stride(), layer.winner_kl, *grads, torch.rand(())])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_a_flop_counter_sees_the_convolution():
    with counting_flops() as total:
        LWTAConv2d(3, 4, 3).eval()(torch.randn(16, 3, 7, 7))
    assert total() == 2 * 16 * 4 * 25 * 27
