"""What the stack and the single layer compute, on each backend."""

import pytest
import torch
import torch.nn.functional as F

import fastsb
import fastsb.functional as SF
from bench import workloads
from fastsb.experiments import _eager
from tests.helpers import assert_matches_reference, evaluate, fresh_stats, stack_inputs
from tests.triton_backend import precision


def test_it_is_the_papers_layer(backend):
    h, masks, weight, bias, gain, shift = inputs = stack_inputs()
    for z, got in zip(masks, SF.masked_residual_stack(*inputs), strict=True):
        expected = h
        for k in range(len(weight)):
            y = F.leaky_relu(F.linear(expected, weight[k], bias[k]), 0.01)
            expected = F.batch_norm(y, None, None, gain[k], shift[k], True) * z[k] + expected
        torch.testing.assert_close(got, expected)


def test_the_reference_passes_gradcheck():
    inputs = [t.double().requires_grad_() for t in stack_inputs(2, 2, 5, 3, density=1)]
    assert torch.autograd.gradcheck(SF.masked_residual_stack, inputs)


@pytest.mark.parametrize("layers", [0, 3])
@pytest.mark.parametrize("shared", [False, True])
def test_depth_zero_is_the_identity(backend, poisoned, layers, shared):
    inputs = stack_inputs(layers=layers, shared=shared, density=0)
    out, dh, *others = evaluate(SF.masked_residual_stack, inputs)
    assert torch.equal(out, inputs[0].expand(3, -1, -1))
    torch.testing.assert_close(dh, evaluate(lambda h: h.expand(3, -1, -1), inputs[:1])[1])
    assert not any(grad.any() for grad in others)
    assert SF.masked_residual_stack(*inputs).data_ptr() != inputs[0].data_ptr()


def test_no_samples(backend, poisoned):
    out, *grads = evaluate(SF.masked_residual_stack, stack_inputs(samples=0))
    assert out.shape == (0, 19, 21)
    assert not any(grad.any() for grad in grads)


def test_an_empty_layer_does_not_end_the_stack(backend):
    h, masks, *packed = stack_inputs()
    masks[:, 1] = 0
    expected = SF.masked_residual_stack(h, masks[:, ::2], *(p[::2] for p in packed))
    assert torch.equal(SF.masked_residual_stack(h, masks, *packed), expected)


def test_masks_at_the_cutoff_are_exactly_zero(backend):
    inputs = stack_inputs(density=1)
    inputs[1][:, :, 0], inputs[1][:, :, 1], inputs[1][:, :, 2] = 1e-4, -1e-4, 1.001e-4
    stats = fresh_stats(3, 21)
    out, _, dz, *dparams = evaluate(
        lambda *t: SF.masked_residual_stack(*t, running_stats=stats), inputs
    )
    assert torch.equal(out[..., :2], inputs[0][:, :2].expand(3, -1, -1))
    assert not dz[..., :2].any()
    assert dz[..., 2].all()
    assert not any(grad[:, :2].any() for grad in dparams)
    assert stats[2][:, :3].tolist() == [[0, 0, 1]] * 3


def test_without_a_cutoff_zero_masks_get_gradients(backend):
    inputs = stack_inputs(density=0)
    assert evaluate(lambda *t: SF.masked_residual_stack(*t, cutoff=None), inputs)[2].all()


def test_a_nan_mask_shows(backend):
    inputs = stack_inputs(density=0)
    inputs[1][1, 2, 4] = torch.nan
    assert SF.masked_residual_stack(*inputs).isnan().nonzero()[:, [0, 2]].unique().tolist() == [
        1,
        4,
    ]


def test_running_statistics_pool_the_live_samples(backend):
    weight, stats = torch.eye(3)[None], fresh_stats(1, 3)
    masks = torch.tensor([[[1.0, 1, 0]], [[1, 0, 0]]])
    means, variances = [], []
    for _ in range(12):
        h = torch.rand(2, 10, 3) + 5
        SF.masked_residual_stack(h, masks, weight, running_stats=stats)
        for seen, value in ((means, h.mean(1)), (variances, h.var(1))):
            seen.append(torch.stack([value[:, 0].mean(), value[0, 1]]))
    for running, seen in zip(stats, (means, variances), strict=False):
        expected = 0.81 * torch.stack(seen[:10]).mean(0) + 0.09 * seen[10] + 0.1 * seen[11]
        torch.testing.assert_close(running[0, :2], expected)
    assert [t[0, 2].item() for t in stats] == [0, 1, 0]
    assert stats[2].tolist() == [[12, 12, 0]]

    before = [t.clone() for t in stats]
    out = SF.masked_residual_stack(h, masks * 0 + 1, weight, running_stats=stats, training=False)
    normalised = (h - stats[0]) / (stats[1] + 1e-5).sqrt()
    torch.testing.assert_close(out, h + normalised * torch.tensor([1, 1, 0]))
    assert all(map(torch.equal, stats, before))


@pytest.mark.parametrize(
    "use",
    [
        lambda out: out.sum(),
        lambda out: torch.cat([out, 2 * out[:, :, :3]], 2),
        lambda out: out.permute(2, 0, 1).contiguous(),
        lambda out: out[1, ::2],
    ],
    ids=["sum", "cat", "transpose", "slice"],
)
@pytest.mark.slow_to_interpret
def test_incoming_gradients_of_any_layout(fused, use):
    assert_matches_reference(lambda *t: use(SF.masked_residual_stack(*t)), stack_inputs())


@pytest.mark.slow_to_interpret
def test_inputs_of_any_layout(fused):
    h, masks, weight, *units = inputs = stack_inputs(shared=False, per_row=True)
    awkward = [
        h.transpose(0, 2).contiguous().transpose(0, 2),
        masks.contiguous(memory_format=torch.channels_last),
        weight.mT.contiguous().mT,
        *(t.repeat_interleave(2, 1)[:, ::2] for t in units),
    ]
    assert not any(t.is_contiguous() for t in awkward)
    results = (evaluate(SF.masked_residual_stack, values) for values in (awkward, inputs))
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("per_row", [False, True])
@pytest.mark.slow_to_interpret
def test_nothing_is_overwritten(backend, per_row):
    inputs = [t.requires_grad_() for t in stack_inputs(per_row=per_row)]
    upstream = torch.randn(3, 19, 21)
    before = [t.detach().clone() for t in (*inputs, upstream)]
    out = SF.masked_residual_stack(*inputs)
    kept = out.detach().clone()
    first = torch.autograd.grad(out, inputs, upstream, retain_graph=True)
    evaluate(SF.masked_residual_stack, stack_inputs())
    assert all(map(torch.equal, first, torch.autograd.grad(out, inputs, upstream)))
    assert all(map(torch.equal, (*inputs, upstream, out), (*before, kept)))


def test_second_derivatives():
    def penalty(*inputs):
        out = SF.masked_residual_stack(*inputs)
        return torch.autograd.grad(out.sin().sum(), inputs[0], create_graph=True)[0]

    assert_matches_reference(penalty, stack_inputs())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.slow_to_interpret
def test_autocast_computes_in_float32(backend, dtype, bias):
    h, masks, weight, offset, gain, shift = stack_inputs()
    h, rest = h.to(dtype).requires_grad_(), (masks, weight, offset if bias else None, gain, shift)
    stats, plain = fresh_stats(3, 21), fresh_stats(3, 21)
    with torch.autocast("cpu", dtype):
        out = SF.masked_residual_stack(h, *rest, running_stats=stats)
    out.sum().backward()
    assert torch.equal(out, SF.masked_residual_stack(h.float(), *rest, running_stats=plain))
    assert all(map(torch.equal, stats, plain))
    assert (out.dtype, h.grad.dtype, stats[0].dtype) == (torch.float32, dtype, torch.float32)


def test_half_precision_tensors(backend):
    inputs, stats = [t.bfloat16() for t in stack_inputs()], fresh_stats(3, 21, dtype=torch.bfloat16)
    wide = fresh_stats(3, 21)
    # A GPU multiplies a small stack's half-precision tensors in TF32. A CPU ignores this setting.
    with precision(torch.backends.cuda.matmul, "tf32"):
        expected = SF.masked_residual_stack(*(t.float() for t in inputs), running_stats=wide)
    assert torch.equal(SF.masked_residual_stack(*inputs, running_stats=stats), expected.bfloat16())
    assert torch.equal(stats[0], wide[0].bfloat16())


@pytest.mark.parametrize(
    ("h_shape", "mask_shape", "broadcast"),
    [
        ((7, 5), (5,), (5,)),
        ((7, 5), (7, 5), (7, 5)),
        ((7, 5), (3, 1, 5), (3, 1, 5)),
        ((7, 5), (3, 7, 5), (3, 7, 5)),
        ((3, 7, 5), (5,), (5,)),
        ((3, 7, 5), (3, 5), (3, 1, 5)),
        ((3, 7, 5), (3, 7, 5), (3, 7, 5)),
    ],
)
def test_one_layer(backend, h_shape, mask_shape, broadcast):
    def formula(h, z, weight, bias):
        return F.leaky_relu(F.linear(h, weight, bias)) * z.view(broadcast) + h

    inputs = torch.randn(h_shape), torch.rand(mask_shape) + 0.1, torch.randn(5, 5), torch.randn(5)
    got = evaluate(lambda *t: SF.masked_residual_linear(*t, norm=False), inputs)
    torch.testing.assert_close(got, evaluate(formula, inputs))


def test_saves_at_most_half_of_what_batched_pytorch_does():
    h, masks = torch.randn(128, 100, requires_grad=True), workloads.masks(100)
    packed = [p.requires_grad_() for p in workloads.parameters(6, 100)]
    layers = _eager.unpack(*packed)[: max(workloads.depths(masks.requires_grad_()))]
    with fastsb.backend("cpu"):
        ours = workloads.saved_bytes(SF.masked_residual_stack, h, masks, *packed)
    assert 0 < ours <= workloads.saved_bytes(_eager.batched, h, masks, layers) / 2
