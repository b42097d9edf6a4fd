"""Capturing and replaying steps, on a stand-in for CUDA. test_cuda.py does so on a GPU."""

import copy
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.torch_version import TorchVersion

from fastsb import _compat
from fastsb.models import MLP
from fastsb.nn import LWTALinear
from fastsb.training import GaussianLikelihood, Run, _cuda_graphs, fit
from fastsb.training._cuda_graphs import CudaGraphRunner, CudaGraphStep, renew_gradient_accumulators
from fastsb.training._optimizer import LayerwiseOptimizer
from fastsb.training._steps import GeneralStep

DEFAULT_STREAM = SimpleNamespace(wait_stream=lambda _: None)


class Cuda:
    """The part of torch.cuda that the runner uses, and what torch 2.11 leaves after a failure.

    Attributes:
        capturing: The graph that is being captured, if any.
        locked_generators: Those that refuse to draw outside a capture.
        open_pools: Those that the allocator believes a capture to be using.
        error: If set, a captured step raises it between its backward pass and its update.
    """

    def __init__(self):
        self.current, self.capturing, self.locked_generators = DEFAULT_STREAM, None, set()
        self.open_pools = set()
        self.error, self.attempts, self.replays, self.registrations = None, 0, 0, 0

    def Stream(self, _):
        return copy.copy(DEFAULT_STREAM)

    def CUDAGraph(self):
        return Graph(self)

    def current_stream(self, _):
        return self.current

    @contextmanager
    def stream(self, stream):
        before, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = before

    @contextmanager
    def graph(self, graph, pool, stream, capture_error_mode):
        before, self.current = self.current, stream
        graph.capture_begin(capture_error_mode)
        self.open_pools.add(pool)
        try:
            yield
        finally:
            graph.capture_end()
            self.open_pools.remove(pool)
            self.current = before

    def recording(self, step, state, generator):
        """Wrap a step so that a capture changes neither the tensors of `state` nor a generator."""

        def recorded(*batch):
            if not self.capturing:
                assert not self.locked_generators
                return step(*batch)
            self.attempts += 1
            generators = {g: g.get_state() for g in (generator, torch.default_generator)}
            before, graph = copy.deepcopy(state()), self.capturing
            try:
                loss = step(*batch).clone()
            finally:
                for name, tensor in state().items():
                    tensor.copy_(before[name])
                for restored, generator_state in generators.items():
                    restored.set_state(generator_state)
            graph.work = lambda: loss.copy_(step(*batch))
            return loss.fill_(torch.nan)

        return recorded


class Graph:
    def __init__(self, cuda):
        self.cuda, self.generators, self.invalidated = cuda, {torch.default_generator}, False

    def register_generator_state(self, generator):
        self.cuda.registrations += 1
        self.generators.add(generator)

    def capture_begin(self, capture_error_mode):
        assert self.cuda.current is not DEFAULT_STREAM
        assert not self.cuda.capturing
        self.cuda.capturing = self
        self.cuda.locked_generators |= self.generators

    def capture_end(self):
        self.cuda.capturing = None
        if self.invalidated:
            raise RuntimeError("operation failed due to a previous error during capture")
        self.cuda.locked_generators -= self.generators

    def replay(self):
        self.cuda.replays += 1
        self.work()


@pytest.fixture
def cuda(monkeypatch):
    """Makes `fit` use a runner on the CPU, unless cuda_graph is False."""
    cuda, update = Cuda(), LayerwiseOptimizer.step
    for name in ("Stream", "CUDAGraph", "current_stream", "stream", "graph"):
        monkeypatch.setattr(torch.cuda, name, getattr(cuda, name))
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: (0, 1))
    monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: 0)
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", lambda _: None)
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.11.0"))
    monkeypatch.setattr(_compat, "stop_allocating_from", cuda.open_pools.discard)

    def failing_update(optimizer, lr, loss):
        if cuda.capturing and cuda.error:
            cuda.capturing.invalidated = isinstance(cuda.error, RuntimeError)
            raise cuda.error
        update(optimizer, lr, loss)

    def choose_step(run, example):
        """The step object is the general one, with its learning rate in float32 as on a GPU."""
        choose(run, example)
        parts = run.usual_step._parts
        general = GeneralStep(parts, "a test")
        take_one = general.take_one
        general.take_one = lambda x, y, lr, weight: take_one(x, y, float(lr), weight)
        step = CudaGraphStep(parts, general, required=run.wanted is True, kl_varies=False)
        runner = step._runner
        runner._step = cuda.recording(runner._step, run.tensors, run.generators.for_layers)
        runner._may_capture, run.usual_step = run.wanted is not False, step

    def start(run, *arguments, cuda_graph, **options):
        initialise(run, *arguments, cuda_graph=False, **options)
        run.wanted = cuda_graph

    choose, initialise = Run.choose_step, Run.__init__
    monkeypatch.setattr(LayerwiseOptimizer, "step", failing_update)
    monkeypatch.setattr(Run, "__init__", start)
    monkeypatch.setattr(Run, "choose_step", choose_step)
    return cuda


MODELS = {
    "depth": lambda: nn.Sequential(nn.Dropout(0.2), MLP(4, width=8, max_depth=3)),
    "lwta": lambda: nn.Sequential(LWTALinear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)),
}


def fitted(model, **options):
    """Return the history and the weights after 5 epochs of two sizes of batch."""
    x = torch.linspace(-2, 2, 4 * 39).view(-1, 4).sin()
    options |= {"epochs": 5, "batch_size": 20, "seed": 0, "depth_search": False}
    history = fit(model, GaussianLikelihood(), x, x[:, 0], **options)
    return history.loss, history.winner_kl, model.state_dict()


def assert_is_sound(cuda, model):
    assert cuda.current is DEFAULT_STREAM
    assert not cuda.capturing
    assert not cuda.locked_generators
    assert not cuda.open_pools
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("name", MODELS)
def test_replays_take_the_steps_of_a_plain_fit(cuda, name):
    model = MODELS[name]()
    expected = fitted(copy.deepcopy(model), cuda_graph=False)
    torch.testing.assert_close(fitted(model), expected, rtol=0, atol=0)
    assert (cuda.attempts, cuda.replays) == (2, 6)


@pytest.mark.parametrize("name", MODELS)
def test_after_a_failed_capture_each_step_is_taken_once_without_a_graph(cuda, name):
    model, cuda.error = MODELS[name](), RuntimeError("a stale stream")
    expected = fitted(copy.deepcopy(model), cuda_graph=False)
    with pytest.warns(RuntimeWarning, match="without a CUDA graph.*a stale stream") as caught:
        torch.testing.assert_close(fitted(model), expected, rtol=0, atol=0)
    assert (cuda.attempts, cuda.replays, len(caught)) == (1, 0, 1)
    assert_is_sound(cuda, model)


@pytest.mark.parametrize(
    ("error", "wanted", "message"),
    [(RuntimeError, True, "pass cuda_graph=False"), (KeyboardInterrupt, None, None)],
)
def test_a_capture_that_raises_leaves_a_sound_state(cuda, error, wanted, message):
    model, cuda.error = MODELS["depth"](), error()
    with pytest.raises(error, match=message):
        fitted(model, cuda_graph=wanted)
    assert_is_sound(cuda, model)


def summing_runner(cuda, parameters=()):
    generator = torch.Generator()
    step = cuda.recording(lambda x, y, _: x.double().sum() + y.double().sum(), dict, generator)
    return CudaGraphRunner(step, parameters, generator, required=False)


@pytest.mark.full
def test_each_shape_and_dtype_of_x_and_y_has_a_graph_of_its_own(cuda):
    runner, x = summing_runner(cuda), torch.full((4, 3), 0.5)
    batches = [(x.long(), x.long()), (x, x.long()), (x, x), (x, x[:, :1]), (x[:2], x)]
    for inputs, targets in batches * 4:
        assert runner(inputs, targets, 0.1) == inputs.sum() + targets.sum()
    assert (cuda.attempts, cuda.replays) == (5, 10)


@pytest.mark.full
def test_the_graphs_are_few_however_many_shapes_there_are(cuda):
    runner = summing_runner(cuda)
    for length in [*range(1, 40)] * 4:
        assert runner(torch.ones(2, length), torch.ones(2), 0.1) == 2 * length + 2
    assert cuda.attempts == len(runner.captures) == _cuda_graphs._MAX_CAPTURES


@pytest.mark.parametrize(("version", "registrations"), [("2.13.0+cu130", 1), ("2.14.1+cu130", 0)])
def test_the_generator_is_registered_only_where_torch_needs_it(
    cuda, monkeypatch, version, registrations
):
    monkeypatch.setattr(torch, "__version__", TorchVersion(version))
    runner = summing_runner(cuda)
    for _ in range(3):
        runner(torch.ones(2), torch.ones(2), 0.1)
    assert (cuda.replays, cuda.registrations) == (1, registrations)


def test_a_capture_shares_no_autograd_node_with_an_earlier_output(cuda):
    layer, x = nn.Linear(3, 1), torch.ones(2, 3)
    runner, address = summing_runner(cuda, [*layer.parameters()]), layer.weight.data_ptr()
    for _ in range(3):
        earlier_output, earlier_node = layer(x).sum(), get_gradient_edge(layer.weight).node
        runner(x, x, 0.1)
        assert get_gradient_edge(layer.weight).node is not earlier_node
    assert (cuda.replays, layer.weight.data_ptr()) == (1, address)
    (earlier_output + layer(x).sum()).backward()
    assert layer.weight.grad.tolist() == [[4, 4, 4]]


def test_the_nodes_stay_where_a_distributed_wrapper_may_have_hooks_on_them(monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    weight = nn.Parameter(torch.ones(2))
    node = get_gradient_edge(weight).node
    renew_gradient_accumulators([weight])
    assert get_gradient_edge(weight).node is node
