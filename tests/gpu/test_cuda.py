"""What only a GPU can show: real CUDA tensors, tensor cores, streams, graphs and races."""

import copy
import warnings
from contextlib import contextmanager

import pytest
import torch
from torch import nn

import fastsb
import fastsb.functional as SF
from fastsb.kernels import _gpu, kernels_for
from fastsb.models import MLP, ConvNet, LeNet300
from fastsb.nn import AdaptiveDepth, AdaptiveDepthConv2d, AdaptiveDepthMLP
from fastsb.training import CategoricalLikelihood, GaussianLikelihood, fit, predict
from fastsb.training._cuda_graphs import CudaGraphRunner
from fastsb.training._optimizer import LayerwiseOptimizer
from tests.functional.test_conv_stack import conv_inputs
from tests.helpers import rms, stack_inputs
from tests.triton_backend import needs_gpu, precision

pytestmark = [needs_gpu, pytest.mark.triton]

STACKS = {
    "small": (SF.masked_residual_stack, lambda: stack_inputs(5, 4, 128, 100)),
    "small, tall": (SF.masked_residual_stack, lambda: stack_inputs(40, 3, 200, 250, False)),
    "tiled": (SF.masked_residual_stack, lambda: stack_inputs(3, 3, 700, 300)),
    "conv": (SF.masked_residual_conv_stack, lambda: conv_inputs((14, 9), 3, True, 20, 70)),
}
each_stack = pytest.mark.parametrize("kind", STACKS)


def results(function, inputs, **options):
    leaves = [t.detach().requires_grad_() for t in inputs]
    out = function(*leaves, **options)
    generator = torch.Generator(out.device).manual_seed(0)
    upstream = torch.randn(out.shape, generator=generator, device=out.device).bfloat16()
    return [out.detach(), *torch.autograd.grad(out, leaves, upstream.to(out.dtype))]


@contextmanager
def no_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.fixture
def replays(monkeypatch):
    """The number of steps that were replayed, as the length of a list."""
    seen, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: (seen.append(1), replay(g)))
    return seen


def test_cuda_tensors_take_triton_without_being_asked():
    x = torch.ones(3, device="cuda")
    assert kernels_for(x, operation="concrete") is _gpu.kernels
    assert kernels_for(x.double(), operation="concrete") is not _gpu.kernels


@each_stack
@pytest.mark.parametrize(
    ("mode", "bits"), [("tf32", 10), ("float16", 10), ("bfloat16", 7), ("autocast", 7)]
)
def test_reduced_precision_loses_no_more_than_its_rounding(device, kind, mode, bits):
    function, inputs = STACKS[kind]
    dtype = getattr(torch, mode, torch.float32) if mode != "autocast" else torch.float32
    inputs = [t.to(device, dtype) for t in inputs()]
    exact = results(function, [t.double() for t in inputs], negative_slope=1.0)  # no kink
    full = results(function, [t.float() for t in inputs], negative_slope=1.0)
    name = "tf32" if mode == "tf32" else "ieee"
    with (
        precision(torch.backends.cuda.matmul, name),
        precision(torch.backends.cudnn.conv, name),
        torch.autocast("cuda", torch.bfloat16, enabled=mode == "autocast"),
    ):
        got = results(function, inputs, negative_slope=1.0)
    assert mode != "tf32" or not torch.equal(got[0], full[0])
    for i in (0, 1, 2, 3, 5, 6):  # without a kink, batch norm leaves the bias no gradient
        assert got[i].dtype is dtype
        assert rms(full[i] - exact[i]) < 1e-5 * rms(exact[i])
        assert rms(got[i] - exact[i]) < 4 * 2**-bits * rms(exact[i])


@each_stack
def test_repeated_calls_on_busy_streams_agree_to_the_bit(device, kind):
    function, inputs = STACKS[kind]
    inputs, load = [t.to(device) for t in inputs()], torch.randn(1500, 1500, device=device)
    expected, streams, got = results(function, inputs), [torch.cuda.Stream() for _ in range(3)], []
    torch.cuda.synchronize()
    with no_waiting():
        for stream in streams * 30:
            with torch.cuda.stream(stream):
                load @ load
                got.append(results(function, inputs))
    torch.cuda.synchronize()
    assert all(all(map(torch.equal, one, expected)) for one in got)


def test_more_programs_than_the_gpu_holds_at_once(device):
    inputs = [t.to(device) for t in stack_inputs(700, 5, 30, 100)]
    exact = results(SF.masked_residual_stack, [t.double() for t in inputs], negative_slope=0.99)
    got = results(SF.masked_residual_stack, inputs, negative_slope=0.99)
    for i in (0, 1, 2, 3):
        assert rms(got[i] - exact[i]) < 1e-4 * rms(exact[i])


def test_offsets_past_32_bits():
    if torch.cuda.mem_get_info()[0] < 50 * 2**30:
        pytest.skip("needs 50 GiB of GPU memory")
    h, *rest = (t.cuda() for t in stack_inputs(3, 1, 8, 64, density=1))
    rows = 2**31 // 64 // 3 + 4096
    out = SF.masked_residual_stack(h.repeat(rows // 8, 1), *rest, norm=False)
    assert out.numel() > 2**31
    torch.testing.assert_close(out[:, -8:], SF.masked_residual_stack(h, *rest, norm=False))
    del out
    logits = torch.zeros(2**30 + 64, device="cuda")
    draws = SF.concrete_bernoulli(logits, 1.0, num_samples=2)[:, -(2**16) :]
    assert (draws.mean(1) - 0.5).abs().max() < 0.01
    del draws, logits
    torch.cuda.empty_cache()


@pytest.mark.parametrize("rows", [64, 600])
def test_a_users_graph_draws_fresh_masks_at_each_replay(rows):
    stack, x = AdaptiveDepthMLP(40).cuda(), torch.randn(rows, 40, device="cuda")

    def step():
        loss = stack(x, 5).square().mean() + fastsb.kl_loss(stack, 100)
        return torch.autograd.grad(loss, [stack.weight, stack.sticks.log_a])

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    seen = []
    for seed in (1, 2):
        torch.manual_seed(seed)
        graph.replay()
        torch.manual_seed(seed)
        with no_waiting():
            seen.append(step())
        assert all(map(torch.equal, captured, seen[-1]))
    assert not torch.equal(seen[0][0], seen[1][0])


FITS = {
    "mlp": (lambda: MLP(6, width=30), (6,), {}),
    "mlp, tiled": (lambda: MLP(6, width=300, max_depth=4), (6,), {"optimizer": "sgd", "lr": 1e-3}),
    "convnet": (lambda: ConvNet(1, 3, width=16, max_depth=4), (1, 8, 8), {}),
    "lwta": (LeNet300, (784,), {"kl_weight": 0.01, "kl_warmup": 0.5}),
}


@pytest.mark.parametrize("name", FITS)
def test_fit_replays_the_steps_that_it_would_have_run(replays, monkeypatch, name):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    build, shape, options = FITS[name]
    x, start = torch.randn(203, *shape), build().cuda()
    regression, signal = name.startswith("mlp"), x.flatten(1)[:, :4].sum(1)
    runs = []
    for graph in (None, False):
        model = copy.deepcopy(start)
        likelihood = GaussianLikelihood() if regression else CategoricalLikelihood()
        y = signal if regression else (signal > 0).long()
        history = fit(
            model, likelihood, x, y, epochs=8, batch_size=50, seed=0, cuda_graph=graph, **options
        )
        runs.append((history, model.state_dict()))
        assert len(replays) == 8 * 5 - 2 * 2  # two sizes of batch
    assert runs[0][0] == runs[1][0]
    torch.testing.assert_close(runs[0][1], runs[1][1], rtol=0, atol=0)
    assert history.loss[-1] < history.loss[0] or name == "lwta"
    assert predict(model, likelihood, x, num_samples=4).log_prob(y.cuda()).isfinite().all()


def fitted_weights(start, **options):
    model, x = copy.deepcopy(start), torch.linspace(-2, 2, 256, device="cuda").view(64, 4)
    earlier_output = model.eval()(x)
    fit(model, GaussianLikelihood(), x, x[:, 0], epochs=10, seed=0, **options)
    assert earlier_output.grad_fn
    return model.state_dict()


@pytest.mark.filterwarnings("error::RuntimeWarning", "error:.*register_generator_state")
def test_an_earlier_output_does_not_prevent_the_capture(replays):
    start = MLP(4, width=16).cuda()
    expected = fitted_weights(start, cuda_graph=False)
    torch.testing.assert_close(fitted_weights(start), expected, rtol=0, atol=0)
    assert len(replays) == 8


def test_fit_goes_on_after_cuda_invalidates_a_capture(replays, monkeypatch):
    start = nn.Sequential(nn.Dropout(0.1), MLP(4, width=16)).cuda()
    expected, update = fitted_weights(start, cuda_graph=False), LayerwiseOptimizer.step

    def waiting_in_a_capture(optimizer, lr, loss):
        if torch.cuda.is_current_stream_capturing():
            loss.item()
        update(optimizer, lr, loss)

    with monkeypatch.context() as patch:
        patch.setattr(LayerwiseOptimizer, "step", waiting_in_a_capture)
        with pytest.warns(RuntimeWarning, match="without a CUDA graph"):
            torch.testing.assert_close(fitted_weights(start), expected, rtol=0, atol=0)
        with pytest.raises(RuntimeError, match="could not capture"):
            fitted_weights(start, cuda_graph=True)
    assert not replays
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert torch.rand(3, device="cuda").isfinite().all()
    torch.cuda.empty_cache()
    torch.testing.assert_close(fitted_weights(start), expected, rtol=0, atol=0)
    assert len(replays) == 8


def test_a_captured_search_for_the_depth_equals_a_plain_one():
    x, start, runs = torch.randn(400, 3), MLP(3, width=20).cuda(), []
    for graph in (True, False):
        model, y = copy.deepcopy(start), x[:, 0] * x[:, 1] * x[:, 2]
        fit(model, GaussianLikelihood(), x, y, epochs=150, seed=0, cuda_graph=graph)
        runs.append(model.state_dict())
    torch.testing.assert_close(*runs, rtol=0, atol=0)
    assert fastsb.summary(model).supported_depth >= 1


def test_a_fit_resumes_to_the_same_weights(tmp_path, monkeypatch):
    x, start = torch.randn(100, 3), MLP(3, width=20).cuda()

    def run(**options):
        model = copy.deepcopy(start)
        fit(model, GaussianLikelihood(), x, x[:, 0], epochs=6, batch_size=25, seed=0, **options)
        return model.state_dict()

    expected, calls, step = run(), iter(range(14)), CudaGraphRunner.__call__
    with monkeypatch.context() as patch:
        patch.setattr(CudaGraphRunner, "__call__", lambda *args: (next(calls), step(*args))[1])
        with pytest.raises(StopIteration):
            run(checkpoint=tmp_path / "run", checkpoint_seconds=0)
    torch.testing.assert_close(run(checkpoint=tmp_path / "run"), expected, rtol=0, atol=0)


def test_steps_that_a_graph_would_freeze_are_not_captured(replays):
    class Own(nn.Linear):
        def forward(self, x):
            return super().forward(x)

    x, hooked = torch.randn(40, 4), MLP(4, width=8)
    hooked.head.register_forward_hook(lambda *_: None)
    waits = nn.Sequential(AdaptiveDepth(lambda: nn.Linear(4, 4), 4, 3), nn.Linear(4, 1))
    for model in (Own(4, 1), hooked, waits):
        fit(model.cuda(), GaussianLikelihood(), x, x[:, 0], epochs=5)
    assert not replays
    fit(Own(4, 1).cuda(), GaussianLikelihood(), x, x[:, 0], epochs=5, cuda_graph=True)
    assert len(replays) == 3


def test_modules_follow_the_reference_in_training_and_prediction(device):
    for layer, shape in (
        (AdaptiveDepthMLP(24, mask_input=True), (3, 11, 24)),
        (AdaptiveDepthConv2d(8), (5, 8, 6, 7)),
    ):
        x, seen = torch.randn(shape, device=device), []
        for backend in ("triton", "reference"):
            own = copy.deepcopy(layer).to(device)
            torch.manual_seed(3)
            with fastsb.backend(backend):
                loss = own(x, 4).square().mean() + fastsb.kl_loss(own, 10)
                grads = torch.autograd.grad(loss, list(own.parameters()))
                seen.append([loss, grads, own.eval()(x), fastsb.sample(own, x, 6, seed=0)])
        torch.testing.assert_close(*seen, rtol=1e-3, atol=1e-5)


def test_torch_compile_runs_the_kernels():
    model, x = MLP(5, width=24).cuda(), torch.randn(30, 5, device="cuda")
    twin, seen = copy.deepcopy(model), []
    _gpu._failures.clear()  # the first use then falls in the tracing
    with torch._inductor.config.patch(fallback_random=True), warnings.catch_warnings():
        warnings.filterwarnings("error", "fastsb")
        for own, function in ((twin, torch.compile(twin, fullgraph=True)), (model, model)):
            torch.manual_seed(1)
            out = function(x, 3)
            seen.append([out, *torch.autograd.grad(out.square().mean(), list(own.parameters()))])
    assert "fastsb_small_forward" in str(kernels_of(lambda: torch.compile(twin)(x, 3)))
    torch.testing.assert_close(*seen, rtol=1e-4, atol=1e-5)


def kernels_of(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        function()
        torch.cuda.synchronize()
    return [event.key for event in trace.key_averages()]
