"""The workloads on a GPU. Each builds its contenders, and verifies them against one another.

A contender's name is its column, and after a colon the form in which it is written; the table shows
the fastest form.
"""

import copy
import functools
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import fastsb
import fastsb.functional as SF
from bench import test_lwta as lwta
from bench import workloads
from bench.gpu.contenders import FixedDepthTrainer, conv_channels_last, graphed
from bench.workloads import SAMPLES, relative_error
from fastsb.experiments import _eager
from fastsb.training import CategoricalLikelihood, GaussianLikelihood
from fastsb.training._run import Run
from fastsb.training._settings import Settings

_compile = functools.partial(torch.compile, fullgraph=True, dynamic=False)


class Race(NamedTuple):
    contenders: dict[str, Callable[[Any], Any]]
    inputs: Sequence[Any]


class _Form(NamedTuple):
    """A way to write the stack: stack(h, masks, layers, depths), and its layouts."""

    stack: Callable[..., Any]
    memory_format: torch.memory_format
    from_samples: Callable[[Tensor], Any]  # from (S, B, M, ...) to the layout of its output


class _Draw(NamedTuple):
    masks: Tensor
    depths: list[int]
    padded: Tensor  # the masks, with zeros up to `max_depth`


def _stack_race(
    shape: tuple[int, ...], forms: dict[str, _Form], tolerance: float, max_depth: int
) -> Race:
    """Forward and backward, with every gradient.

    fastsb gets masks and weights for `max_depth` layers. PyTorch is told each draw's depths for
    free, and never sees the layers that no draw reaches.
    """
    width, kernel, reached = shape[1], (3, 3) * (len(shape) == 4), len(workloads.KEEP)
    inputs = [
        _Draw(
            z.cuda().requires_grad_(),
            workloads.depths(z),
            F.pad(z, (0, 0, 0, max_depth - reached)).cuda().requires_grad_(),
        )
        for z in [workloads.masks("standard", width) for _ in range(20)]
    ]
    packed = [p.cuda() for p in workloads.parameters(max_depth, width, *kernel)]
    h, grad = torch.randn(shape).cuda(), torch.randn(SAMPLES, *shape).cuda()
    if kernel:
        h = h.contiguous(memory_format=torch.channels_last)
        grad = grad.movedim(2, -1).contiguous().movedim(-1, 2)
    function = SF.masked_residual_conv_stack if kernel else SF.masked_residual_stack

    def ours() -> Callable[[Tensor], Any]:
        own = [t.clone().requires_grad_() for t in (h, *packed)]

        def run(z: Tensor) -> Any:
            out = function(own[0], z, *own[1:])
            return out.detach(), torch.autograd.grad(out, [own[0], z, *own[1:]], grad)

        return run

    def theirs(form: _Form) -> Callable[..., Any]:
        own, layers = h.clone(memory_format=form.memory_format), _eager.unpack(*packed)
        for layer in layers:
            layer[0].data = layer[0].data.contiguous(memory_format=form.memory_format)
        own, upstream = own.requires_grad_(), form.from_samples(grad)

        def run(z: Tensor, depths: list[int]) -> Any:
            used = layers[: max(depths)]
            out = form.stack(own, z, used, depths)
            grads = torch.autograd.grad(out, [own, z, *(p for one in used for p in one)], upstream)
            return [t.detach() for t in out] if isinstance(out, list) else out.detach(), grads

        return run

    examples = {max(draw.depths): draw for draw in inputs}
    eager, replayed = ours(), graphed(ours(), inputs[0].padded)
    contenders = {
        "fastsb": lambda v: eager(v.padded),
        "fastsb, graph": lambda v: replayed(v.padded),
    }
    layouts = dict.fromkeys(contenders, lambda out: out)
    for name, form in forms.items():
        run = theirs(form)
        contenders[name] = lambda v, run=run: run(v.masks, v.depths)
        layouts[name] = form.from_samples
        if not name.startswith("loop"):  # a graph for each depth
            graphs = {
                depth: graphed(functools.partial(theirs(form), depths=v.depths), v.masks)
                for depth, v in examples.items()
            }
            contenders[f"graph: {name}"] = lambda v, graphs=graphs: graphs[max(v.depths)](v.masks)
            layouts[f"graph: {name}"] = form.from_samples

    for depth, value in examples.items():
        out, (dh, dz, *dparams) = eager(value.padded)
        for name, contender in contenders.items():
            got, (eh, ez, *eparams) = contender(value)
            if not name.startswith("fastsb"):
                eparams = [torch.stack(eparams[i::4]) for i in range(4)]
            outs = [torch.stack(t) if isinstance(t, list) else t for t in (layouts[name](out), got)]
            assert relative_error(*outs) < tolerance, name
            pairs = [(dh, eh), (dz[:, :reached], ez[:, :reached] * (value.masks != 0))]
            pairs += [(a[:depth], b[:depth]) for a, b in zip(dparams, eparams, strict=True)]
            # Pre-activations within that tolerance of the LeakyReLU's kink may change sides.
            assert max(relative_error(*pair) for pair in pairs) < max(1e-2, tolerance**0.5), name
    return Race(contenders, inputs)


def _without_depths(stack: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda h, z, layers, depths: stack(h, z, layers)


def dense(rows: int, width: int, max_depth: int = 16) -> Race:
    def by_row(t: Tensor) -> Tensor:
        return t.transpose(0, 1).contiguous()

    plain = torch.contiguous_format
    forms = {
        "loop": _Form(_eager.loop, plain, lambda t: t),
        "batched": _Form(_without_depths(_eager.batched), plain, by_row),
        "compiled": _Form(_without_depths(_compile(_eager.batched)), plain, by_row),
    }
    return _stack_race((rows, width), forms, 1e-5, max_depth)


def conv() -> Race:
    """In TF32, which is torch's default for convolutions."""
    plain, last = torch.contiguous_format, torch.channels_last
    forms = {
        f"loop: {layout}": _Form(
            _eager.conv_loop, layout, lambda t, f=layout: [s.contiguous(memory_format=f) for s in t]
        )
        for layout in (plain, last)
    }
    for name, wrap in (("batched", lambda f: f), ("compiled", _compile)):
        forms[f"{name}: contiguous"] = _Form(
            _without_depths(wrap(_eager.conv_batched)),
            plain,
            lambda t: t.transpose(0, 1).flatten(1, 2).contiguous(),
        )
        forms[f"{name}: channels last"] = _Form(
            _without_depths(wrap(conv_channels_last)), last, lambda t: t.movedim(2, -1).contiguous()
        )
    return _stack_race((64, 64, 14, 14), forms, 2e-2, max_depth=16)


def step() -> Race:
    """Sampling, loss, KL, backward and AdamW, slow enough that the posterior stays as it is."""
    rows, lr, model = 1000, 1e-5, workloads.step_model().cuda()
    x, y = torch.randn(128, 8).cuda(), torch.randn(128, 1).cuda()
    stack, likelihood = model.stack, GaussianLikelihood().cuda()
    with torch.no_grad():
        depths = SF.sample_structure(*stack.sticks.concentrations(), 100, 999 * SAMPLES).depths
        depth = statistics.median(depths.view(-1, SAMPLES).amax(1).tolist())
    eager = {
        name: _eager.EagerTrainer(model, rows, SAMPLES, lr, function)
        for name, function in (("loop", None), ("batched", _eager.batched))
    }
    fixed = functools.partial(FixedDepthTrainer, model, rows, SAMPLES, lr, depth)

    with torch.no_grad():  # on the same masks all compute the same loss, up to known constants
        z = torch.rand(SAMPLES, 16, 100).clamp(min=0.01) * (torch.arange(16) < depth)[:, None]
        z, h = z.cuda(), F.leaky_relu(model.input(x))
        h = SF.masked_residual_stack(h, z, stack.weight, stack.bias, stack.gain, stack.shift)
        ours = (
            likelihood(model.head(h), y) + fastsb.kl_loss(model, rows) - math.log(2 * math.pi) / 2
        )
        alpha, beta = stack.sticks.prior
        prior = 16 * (math.lgamma(alpha) + math.lgamma(beta) - math.lgamma(alpha + beta)) / rows
        losses = [*(t.loss(x, y, z) for t in eager.values()), fixed().loss(x, y, z, z) + prior]
        assert all(torch.allclose(ours, theirs, rtol=1e-4) for theirs in losses)

    settings = Settings(epochs=1, batch_size=128, num_samples=SAMPLES, lr=lr, weight_decay=0.01)
    steps = {name: trainer.step for name, trainer in eager.items()}
    steps["compiled"] = fixed(_compile).step
    steps["graph: batched"] = graphed(fixed().step, x, y)
    steps["graph: compiled"] = graphed(fixed(_compile).step, x, y)
    for name, graph in (("fastsb", False), ("fastsb, graph", True)):
        run = Run(
            *copy.deepcopy((model, likelihood)), settings, rows=rows, seed=0, cuda_graph=graph
        )
        steps[name] = functools.partial(run.step, lr=lr)
    return Race({name: lambda _, f=f: f(x, y) for name, f in steps.items()}, range(20))


def lwta_step() -> Race:
    """LeNet-300-100 on 250 rows, as halfway through training."""
    model, weight = fastsb.models.LeNet300().cuda(), lwta.KL_WEIGHT / lwta.ROWS
    x, y = torch.rand(lwta.BATCH, 784).cuda(), torch.randint(10, (lwta.BATCH,)).cuda()
    for layer in model.layers[1:]:
        layer.gate_logits.data.normal_(0, 2)
        layer.log_std.data.normal_(-3, 0.5)
    scalars = torch.tensor([0.5**0.5, weight]).cuda().unbind()

    def theirs(wrap: Callable[..., Any]) -> Callable[..., Tensor]:
        eager = lwta.Eager(model)
        optimizer = torch.optim.Adam(eager.parameters(), lwta.LR, fused=True, capturable=True)
        loss_of = wrap(eager)

        def step(x: Tensor, y: Tensor) -> Tensor:
            optimizer.zero_grad()
            (loss := loss_of(x, y, *scalars)).backward()
            optimizer.step()
            return loss.detach()

        return step

    def ours(graph: bool) -> tuple[Run, Callable[..., Tensor]]:
        own = copy.deepcopy(model), CategoricalLikelihood()
        run = Run(*own, lwta.SETTINGS, rows=lwta.ROWS, seed=0, cuda_graph=graph)
        run.annealing.set(0.5)
        return run, functools.partial(run.step, lr=lwta.LR)

    steps = {"batched": theirs(lambda f: f), "compiled": theirs(_compile)}
    steps["graph: batched"] = graphed(theirs(lambda f: f), x, y)
    steps["graph: compiled"] = graphed(theirs(_compile), x, y)
    run, steps["fastsb"] = ours(False)
    steps["fastsb, graph"] = ours(True)[1]
    # Each draws its own noise, so the losses agree in the mean, within five standard errors.
    losses = {k: torch.tensor([float(f(x, y)) for _ in range(40)]) for k, f in steps.items()}
    run.annealing.observe()
    winners, first = weight * run.annealing.take_winner_kl()[0], losses["batched"]
    for name, own in losses.items():
        gap = own.mean() + winners * name.startswith("fastsb") - first.mean()
        assert abs(gap) < 5 * ((own.var() + first.var()) / 40).sqrt(), name
    return Race({name: lambda _, f=f: f(x, y) for name, f in steps.items()}, range(20))


RACES: dict[str, Callable[[], Race]] = {
    "uci step": step,
    **{
        f"stack, K = {max_depth}, {rows:,} rows": functools.partial(dense, rows, 100, max_depth)
        for rows in (128, 1024)
        for max_depth in (16, 100)
    },
    "tiny": functools.partial(dense, 200, 20),
    "wide": functools.partial(dense, 256, 512),
    "conv": conv,
    "SB-LWTA step": lwta_step,
}
