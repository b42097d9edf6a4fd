"""torch.compile, the custom ops behind it, and torch.export."""

import copy

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import fastsb
from fastsb.models import MLP, ConvNet
from fastsb.training import GaussianLikelihood
from tests.functional.test_conv_stack import conv_inputs
from tests.helpers import fresh_stats, python, stack_inputs
from tests.pytorch.nets import gradients, loss_of, make, set_depth


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    # With torch's own generator a compiled model draws the masks that an eager one does.
    with torch._inductor.config.patch(fallback_random=True):
        yield


@pytest.mark.full
def test_one_graph_serves_every_depth(case):
    net, x = case
    twin, counter = copy.deepcopy(net), CompileCounterWithBackend("inductor")
    compiled = torch.compile(twin, fullgraph=True, backend=counter)
    for depth in (1, 3, 0, 2):
        set_depth(net[1], depth), set_depth(twin[1], depth)
        torch.testing.assert_close(gradients(twin, x, compiled), gradients(net, x))
        torch.testing.assert_close(twin.state_dict(), net.state_dict())
    assert counter.frame_count == 1
    assert "fastsb.structure" in counter.graphs[0].code
    with torch.no_grad():
        torch.testing.assert_close(compiled.eval()(x), net.eval()(x))


@pytest.mark.full
def test_a_whole_loss_with_a_free_batch(case, backend):
    net, x = case
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(loss_of, fullgraph=True, backend=counter)
    for rows in (x[:7].clone(), x[:5].clone()):
        torch._dynamo.mark_dynamic(rows, 0)
        expected = gradients(net, rows)
        net.zero_grad()
        torch.manual_seed(1)
        loss = compiled(net, rows)
        loss.backward()
        torch.testing.assert_close([loss, *(p.grad for p in net.parameters())], expected)
    assert counter.frame_count == 1


@pytest.mark.parametrize(
    ("make_model", "shape"),
    [(lambda: MLP(3, width=6), (8, 3)), (lambda: ConvNet(2, 1, width=6), (8, 2, 6, 6))],
)
def test_compiled_models_sample_and_score(make_model, shape):
    model, likelihood, x = make_model(), GaussianLikelihood(), torch.randn(shape)

    def loss(x):
        return likelihood(model(x, num_samples=3), x.flatten(1)[:, :1])

    found = gradients(model, x, torch.compile(loss, fullgraph=True, backend="aot_eager"))
    torch.testing.assert_close(found, gradients(model, x, loss))
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert torch.equal(fastsb.sample(compiled, x, 4, seed=0), fastsb.sample(model, x, 4, seed=0))


def leaves(*shapes):
    return [(torch.rand(shape) + 0.5).requires_grad_() for shape in shapes]


def stack_arguments(inputs, stats=True, fixed=False, taped=True):
    inputs = [t if t is None else t.requires_grad_(taped) for t in inputs]
    running = fresh_stats(*inputs[2].shape[:2]) if stats else (None, None, None)
    return *inputs, *running, taped, True, fixed, 1e-4, 0.01, 0, fixed, False, 0, False


SEED = torch.tensor(5)
CALLS = [
    ("stack", lambda: stack_arguments(stack_inputs())),
    ("stack", lambda: stack_arguments(stack_inputs(shared=False, per_row=True), fixed=True)),
    ("stack", lambda: stack_arguments([*stack_inputs()[:3], None, None, None], stats=False)),
    ("stack", lambda: stack_arguments(conv_inputs())),
    ("stack", lambda: stack_arguments(conv_inputs(channels_last=True))),
    ("stack", lambda: stack_arguments(conv_inputs(channels_last=True), fixed=True, taped=False)),
    ("structure", lambda: (*leaves(4, 4), SEED, False, 6, 3, 0.5, False)),
    ("beta_kl", lambda: (*leaves(4, 4), True, 1.1, 2.0, None)),
    ("beta_kl", lambda: (*leaves(4, 4), False, 1.1, 2.0, 0.1)),
    ("concrete", lambda: (*leaves((3, 5)), SEED, 2, 0.5, False)),
    ("gumbel", lambda: (*leaves((3, 5)), SEED, 2, 0.5, True)),
    ("gaussian_nll", lambda: (*leaves((3, 5, 2), ()), torch.randn(5, 2))),
    ("mask_residual", lambda: (*leaves((3, 5, 2), 5, (3, 5, 2)), 1, 1e-4)),
]


@pytest.mark.parametrize(("name", "arguments"), CALLS, ids=[name for name, _ in CALLS])
def test_opcheck(poisoned, name, arguments):
    results = torch.library.opcheck(getattr(torch.ops.fastsb, name).default, arguments())
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.long_grid
def test_export_with_a_free_batch(case, strict):
    net, x = case
    gradients(net, x)
    free = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(net.eval(), (x,), dynamic_shapes=free, strict=strict)
    assert "ops.fastsb" not in program.graph_module.code
    for rows in (x[:1], x[:3], torch.cat([x, x])):
        torch.testing.assert_close(program.module()(rows), net(rows))


@pytest.mark.long_grid
def test_export_in_training_mode(case):
    net, x = case
    exported = torch.export.export(copy.deepcopy(net), (x,)).module()
    for seed in range(3):
        torch.manual_seed(seed)
        expected = net(x)
        torch.manual_seed(seed)
        torch.testing.assert_close(exported(x), expected)


@pytest.mark.full
def test_an_exported_program_runs_without_fastsb(tmp_path):
    net, x = make("conv")
    gradients(net, x)
    torch.export.save(torch.export.export(net.eval(), (x,)), tmp_path / "net.pt2")
    torch.save((x, net(x)), tmp_path / "data.pt")
    code = (
        "import sys, torch; x, y = torch.load('data.pt');"
        "print(torch.allclose(torch.export.load('net.pt2').module()(x), y, atol=1e-5));"
        "print('fastsb' in sys.modules)"
    )
    assert python("-c", code, cwd=tmp_path).stdout.split() == ["True", "False"]
