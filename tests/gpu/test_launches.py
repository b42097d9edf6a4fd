"""Launches in a training step on the uci workload. `pytest -s` prints the counts."""

from contextlib import contextmanager

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fastsb.functional as SF
from bench import workloads
from fastsb.experiments import _eager
from fastsb.nn import AdaptiveDepthConv2d, AdaptiveDepthMLP
from fastsb.training import GaussianLikelihood, Run, Settings
from tests.helpers import assert_matches_reference, evaluate, stack_inputs
from tests.triton_backend import precision

NO_WORK = ("empty", "new_empty", "empty_like", "_unsafe_view", "_record_function_enter_new")


class Operators(TorchDispatchMode):
    """Lists torch's operators, but for views and allocations."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        if not (operator.is_view or name in NO_WORK or operator.namespace != "aten"):
            self.names.append(name)
        return operator(*args, **kwargs or {})


@contextmanager
def launches():
    """Lists kernels in place of running them, which works as the host reads nothing they write."""
    from fastsb.kernels.triton._launch import Kernel

    with pytest.MonkeyPatch.context() as patch, Operators() as operators:
        patch.setattr(Kernel, "_run", lambda kernel, *_: operators.names.append(kernel.name))
        yield operators.names
    assert "_local_scalar_dense" not in operators.names


@pytest.mark.parametrize("max_depth", [6, 16, 100])
def test_sampling_and_stack_take_at_most_12_launches(device, max_depth):
    stack = workloads.step_model(max_depth=max_depth).stack.to(device)
    h = torch.randn(128, 100, device=device, requires_grad=True)
    upstream = torch.randn(workloads.SAMPLES, *h.shape, device=device)

    def run():
        torch.autograd.grad(stack(h, workloads.SAMPLES), [h, *stack.parameters()], upstream)

    if h.is_cuda:
        run()  # the check at first use needs real results
    with launches() as names:
        run()
    print(f"\nK = {max_depth}: {len(names)} launches: {', '.join(names)}")
    assert 0 < len(names) <= 12


def test_a_step_takes_a_fraction_of_eager_pytorchs_operators(device):
    model, likelihood = workloads.step_model().to(device), GaussianLikelihood().to(device)
    x, y = torch.randn(128, 8, device=device), torch.randn(128, 1, device=device)
    counts = {}
    for name, stack in (("loop", None), ("batched", _eager.batched)):
        trainer = _eager.EagerTrainer(model, 1000, workloads.SAMPLES, 1e-5, stack)
        trainer.step(x, y)
        with Operators() as operators:
            trainer.step(x, y)
        counts[name] = len(operators.names)
    settings = Settings(
        epochs=1, batch_size=128, num_samples=workloads.SAMPLES, lr=1e-5, weight_decay=0.01
    )
    run = Run(model, likelihood, settings, rows=1000, seed=0, cuda_graph=False)
    if x.is_cuda:
        run.step_on(x, y, 1e-5)
    with launches() as names:
        run.step_on(x, y, 1e-5)
    print(f"\nwhole step: {len(names)} launches ({', '.join(names)}); eager operators: {counts}")
    assert 0 < len(names) <= min(counts.values()) / 4


def test_a_large_tape_is_cut_to_the_depth(device, monkeypatch):
    from fastsb.kernels.triton._stack import _tiled

    inputs = [t.to(device) for t in stack_inputs(2, 5, 5, 7, per_row=True, density=0.8)]
    inputs[1][:, 3:] = 0

    def run():
        leaves = [t.clone().requires_grad_() for t in inputs]
        out = SF.masked_residual_stack(*leaves)
        tape = len(out.grad_fn.saved_tensors[0])
        return tape, [out, *torch.autograd.grad(out.square().sum(), leaves)]

    whole, expected = run()
    monkeypatch.setattr(_tiled, "_LARGE_TAPE", 0)
    cut, got = run()
    assert cut < whole
    assert all(map(torch.equal, got, expected))


@pytest.mark.parametrize("images", [False, True])
def test_the_tiled_stacks_launches_do_not_grow_with_max_depth(device, images):
    counts = set()
    for max_depth in (7, 16, 100):
        stack = (AdaptiveDepthConv2d if images else AdaptiveDepthMLP)(16, max_depth).to(device)
        h = torch.randn((4, 16, 9, 9) if images else (300, 16), device=device, requires_grad=True)

        def run(stack=stack, h=h):
            torch.autograd.grad(stack(h, 5).sum(), [h, *stack.parameters()])

        if h.is_cuda:
            run()
        with launches() as names:
            run()
        counts.add(len(names))
    print(f"\ntiled: {counts} launches")
    assert len(counts) == 1


@pytest.mark.parametrize("images", [pytest.param(False, marks=pytest.mark.full), True])
@pytest.mark.parametrize("per_row", [pytest.param(False, marks=pytest.mark.full), True])
@pytest.mark.full
def test_deep_layers_in_one_launch(device, monkeypatch, images, per_row):
    from fastsb.kernels.triton._stack import _tiled

    monkeypatch.setattr(_tiled, "_OWN_LAUNCHES", 1)
    h, masks, weight, *units = stack_inputs(2, 5, 3 if images else 257, 9, per_row=per_row)
    if images:
        h, weight = torch.randn(*h.shape, 4, 5), torch.randn(*weight.shape, 3, 3) / 9
    masks[:, 4], masks[0, 2:], masks[1, 2] = 0, 0, 0  # an end, an early end and a gap
    stack = SF.masked_residual_conv_stack if images else SF.masked_residual_stack

    def run(*inputs):
        place = device if inputs[0].dtype is torch.float32 else "cpu"
        return stack(*(t.to(place) for t in inputs)).cpu()

    inputs = [h, masks, weight, *units]
    with precision(torch.backends.cudnn.conv, "ieee"):
        assert_matches_reference(run, inputs, trials=3)
        with torch.no_grad():
            untaped = run(*inputs)
        assert torch.equal(untaped, evaluate(run, inputs)[0])
