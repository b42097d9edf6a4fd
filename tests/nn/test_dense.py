import copy

import pytest
import torch
from torch import nn

import fastsb
import fastsb.functional as SF
from fastsb.models import MLP
from fastsb.nn import AdaptiveDepthMLP, MaskedResidualLinear


def warmed(module, x):
    for _ in range(3):
        module(x, 10)
    return module.eval()


def test_shapes(backend):
    stack, x = AdaptiveDepthMLP(6, 5), torch.randn(4, 3, 6)
    assert stack(x[0]).shape == (3, 6)
    assert stack(x[0, 0]).shape == (6,)
    assert (
        stack(x).shape == stack(x, sample_dim=0).shape == stack(x, sample_dim=-2).shape == x.shape
    )
    assert stack(x, num_samples=5).shape == (5, 4, 3, 6)
    assert stack(x[:0], num_samples=2).shape == (2, 0, 3, 6)


def test_leading_axes_are_rows_unless_named_as_samples():
    stack, x = AdaptiveDepthMLP(6, 5), torch.randn(7, 6)

    def seeded(*args, **kwargs):
        torch.manual_seed(1)
        return stack(*args, **kwargs)

    repeated = x.expand(3, -1, -1)
    assert torch.equal(seeded(repeated).flatten(0, 1), seeded(repeated.flatten(0, 1)))
    assert torch.equal(seeded(repeated, sample_dim=0), seeded(x, num_samples=3))
    assert torch.equal(seeded(repeated.transpose(0, 1), sample_dim=1).transpose(0, 1), seeded(x, 3))


def test_eval_before_any_training_is_the_identity(backend):
    stack, x = AdaptiveDepthMLP(6).eval(), torch.randn(5, 6)
    assert torch.equal(stack(x), x)
    assert torch.equal(stack(x, 2), x.expand(2, -1, -1))
    assert torch.equal(MaskedResidualLinear(6).eval()(x, torch.ones(6)), x)
    assert MLP(6).eval()(x).isfinite().all()


def test_a_plain_call_in_eval_uses_the_expected_masks(backend):
    x = torch.randn(20, 6)
    stack = warmed(AdaptiveDepthMLP(6, 3, start=(3, 1), start_depth=2, prior=(1, 1)), x)
    masks = torch.tensor([0.75, 0.5625, 0.28125])[None, :, None].expand(1, 3, 6)
    stats = stack.running_mean, stack.running_var, stack.running_count
    packed = stack.weight, stack.bias, stack.gain, stack.shift
    expected = SF.masked_residual_stack(x, masks, *packed, running_stats=stats, training=False)
    state = torch.get_rng_state()
    torch.testing.assert_close(stack(x), expected[0])
    assert torch.equal(torch.get_rng_state(), state)


def test_every_parameter_gets_a_gradient_and_skipped_layers_get_zeros(backend):
    model = MLP(3, width=8, max_depth=60)
    (model(torch.randn(9, 3), 4).sum() + fastsb.kl_loss(model, 9)).backward()
    assert all(p.grad.any() for p in model.parameters())
    assert not model.stack.weight.grad[30:].any()


@pytest.mark.parametrize("options", [{"bias": False}, {"norm": False}, {"dtype": torch.float64}])
def test_options(options):
    stack, layer = AdaptiveDepthMLP(4, 3, **options), MaskedResidualLinear(4, **options)
    x = torch.randn(5, 4, dtype=options.get("dtype"))
    for module, out in ((stack, stack(x)), (layer, layer(x, x[0].abs()))):
        assert out.dtype == x.dtype
        assert not torch.equal(out, x)
        assert (module.bias is None) == ("bias" in options)
        assert (module.running_mean is None) == (module.gain is None) == ("norm" in options)


def test_the_layer_tracks_its_live_units(backend):
    layer = MaskedResidualLinear(3)
    layer(torch.randn(8, 3), torch.tensor([1.0, 0, 0.5]))
    assert layer.state_dict()["running_count"].tolist() == [1, 0, 1]


def test_the_authors_form_masks_the_input():
    model = MLP(3, width=50, max_depth=4, mask_input=True, start=(1, 1e4), start_depth=1).eval()
    assert model.stack.weight.shape == (3, 50, 50)
    assert model.input_norm is not None
    draws = model(torch.randn(5, 3), 2)
    assert torch.equal(draws, model.head.bias.expand_as(draws))


def test_reset_parameters_after_building_on_the_meta_device():
    model = MLP(3, width=8, device="meta").to_empty(device="cpu")
    model.reset_parameters()
    expected = MLP(3, width=8).stack.state_dict()
    for name, value in model.stack.state_dict().items():
        assert name == "weight" or torch.equal(value, expected[name])
    assert float(model.stack.weight.detach().std()) == pytest.approx(0.5, rel=0.1)


def test_kl_loss_by_hand(backend):
    stack = AdaptiveDepthMLP(4, 5, prior=(1, 1), start=(2, 1), start_depth=3)
    tree = nn.Sequential(stack, nn.Sequential(copy.deepcopy(stack)), stack)
    per_stick = torch.tensor(2.0).log() - 0.5
    torch.testing.assert_close(fastsb.kl_loss(tree, dataset_size=10), 6 * per_stick / 10)
    assert fastsb.kl_loss(nn.Linear(2, 2), 10) == 0


def test_the_kl_of_several_stacks_is_the_sum_of_their_own(monkeypatch):
    priors = [(1, 2), (3, 1), (1, 2), (1, 2), (1, 2), (3, 1), (1, 2)]
    stacks = nn.ModuleList(AdaptiveDepthMLP(4, 2 + k, prior=p) for k, p in enumerate(priors))
    stacks[2].sticks.set_objective(kl_scale=0.5)
    stacks[3].sticks.set_objective(layer_cost=2.0)
    monkeypatch.setattr(stacks[4].sticks, "kl", lambda weight: stacks[4].sticks.log_a.sum())
    logs = [p for stack in stacks for p in stack.sticks.parameters()]
    together, apart = fastsb.kl_loss(stacks, 7), sum(fastsb.kl_loss(each, 7) for each in stacks)
    torch.testing.assert_close(
        *((kl, torch.autograd.grad(kl, logs, materialize_grads=True)) for kl in (together, apart))
    )


def test_autocast_leaves_sticks_kl_and_statistics_in_float32(backend):
    model = MLP(3, width=8)
    with torch.autocast("cpu", torch.bfloat16):
        kl, masks = fastsb.kl_loss(model, 9), model.stack.sticks(2)
        (model(torch.randn(9, 3), 2).sum() + kl).backward()
    assert {kl.dtype, masks.dtype, model.stack.running_var.dtype} == {torch.float32}
    assert all(p.grad.isfinite().all() for p in model.parameters())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: AdaptiveDepthMLP(0), "features must be at least 1"),
        (lambda: AdaptiveDepthMLP(4, 2.5), "max_depth must be an integer"),
        (lambda: AdaptiveDepthMLP(4, prior=1.1), "prior must be a pair"),
        (lambda: AdaptiveDepthMLP(4, temperature=0), "temperature"),
        (lambda: AdaptiveDepthMLP(4, dtype=torch.int32), "dtype"),
        (lambda: AdaptiveDepthMLP(4)(torch.ones(2, 5)), "4 features"),
        (lambda: AdaptiveDepthMLP(4)(torch.ones(2, 4).double()), "float64"),
        (lambda: AdaptiveDepthMLP(4)(torch.ones(2, 4), 0), "num_samples"),
        (lambda: AdaptiveDepthMLP(4)(torch.ones(2, 4), sample_dim=1), "sample_dim"),
        (lambda: AdaptiveDepthMLP(4)(torch.ones(2, 3, 4), 5, sample_dim=0), "num_samples=5"),
        (lambda: MLP(4)(torch.ones(4)), r"\(rows, 4\)"),
        (lambda: fastsb.kl_loss(MLP(4), 0), "dataset_size"),
        (lambda: fastsb.kl_loss(MLP(4).parameters(), 5), "torch.nn.Module"),
    ],
)
def test_errors(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
