"""Chooses a fused step because of what a model's `forward` computes, or says why there is none."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from fastsb import _compat
from fastsb._graph import (
    Graph,
    UnsupportedError,
    check_modules,
    is_builtin,
    layer_sequence,
    lower,
)
from fastsb.kernels import cpu, kernels_for
from fastsb.nn import (
    BatchNormalised,
    Enumerable,
    Fusable,
    GatedChain,
    GatedLayer,
    Inputs,
    drawing_from,
    find_variational,
    has_rows,
    map_rows,
    run_samples,
    takes_num_samples,
    total_kl,
    trace_call,
)
from fastsb.training._fused_step import ChainStep, NetworkStep
from fastsb.training._likelihood import FusedLikelihood, Likelihood
from fastsb.training._steps import Elbo, GeneralStep, Step, StepParts

_WITH_STATISTICS = _compat.NormBase, BatchNormalised, GatedLayer
_TRIAL_ROWS = 32
_TOLERANCE = 1e-3  # Batch norm on a few rows magnifies the routes' different rounding.


def _described(likelihood: Likelihood, graph: Graph) -> FusedLikelihood:
    check_modules(likelihood, "likelihood", graph.snapshot)
    if not is_builtin(likelihood) or (description := likelihood._as_fused()) is None:
        raise UnsupportedError(f"the likelihood {type(likelihood).__name__} has no fused kernel")
    return description


def _check_ownership(parts: StepParts, graph: Graph) -> None:
    """Check that the modules and the learning tensors in the graph belong to the model.

    The kernels would add the KL term of any stack, and leave a `grad` on no tensor.
    """
    modules, parameters = {*parts.model.modules()}, {*parts.optimizer.parameters}
    for node in graph.all_nodes():
        if node.module is not None and node.module not in modules:
            raise UnsupportedError(f"{node.place} is not registered as a part of the model")
        for leaf in _compat.tree_leaves((node.args, node.kwargs)):
            if isinstance(leaf, Tensor) and leaf.requires_grad and leaf not in parameters:
                raise UnsupportedError(f"{node.place} uses a parameter that fit does not train")


def _check_tensors(parts: StepParts) -> None:
    parameters = [*parts.model.parameters(), *parts.likelihood.parameters()]
    if not all(p.is_cpu and p.dtype is torch.float32 for p in parameters):
        raise UnsupportedError("a fused step needs float32 parameters on a CPU")
    if kernels_for(*parameters) is not cpu:
        raise UnsupportedError("the CPU's kernels are not in use")
    if parts.optimizer.cpu_update is None:
        raise UnsupportedError("a parameter is not contiguous")


def _network_step(parts: StepParts, graph: Graph, likelihood: FusedLikelihood) -> NetworkStep:
    network, stacks = lower(graph, parts.likelihood._select)
    # The kernels add the KL terms of the stacks that they run, and know of no others.
    in_stacks = {module for stack in stacks for module in stack.modules()}
    for module in find_variational(parts.model):
        if module not in in_stacks:
            raise UnsupportedError(f"the KL term of a {type(module).__name__} has no fused kernel")
    for stack in stacks:
        if not all(module.training for module in (stack, *find_variational(stack))):
            raise UnsupportedError(f"a frozen {type(stack).__name__} stays in eval()")
    return NetworkStep(parts, network, likelihood, graph.snapshot.is_current)


def _chain_step(parts: StepParts, graph: Graph, likelihood: FusedLikelihood) -> ChainStep:
    if (likelihood.name, parts.num_samples) != ("categorical", 1):
        raise UnsupportedError("SB-LWTA layers are fused only for classes, with num_samples=1")
    if not isinstance(parts.example[0], Tensor):
        raise UnsupportedError("SB-LWTA layers are fused only on one tensor")
    layers = layer_sequence(graph)
    chain = GatedChain(layers, (round(parts.typical_rows), *parts.example[0].shape[1:]))
    if find_variational(parts.model) != [m for m in layers if isinstance(m, GatedLayer)]:
        raise UnsupportedError("forward does not run each SB-LWTA layer in the model's order")
    for layer in (link for link in layers if isinstance(link, nn.Module)):
        graph.snapshot.watch_contents(vars(layer))  # The chain has built in its options.
    return ChainStep(parts, chain, graph.snapshot.is_current)


@contextmanager
def _without_effects(parts: StepParts, draws_from_torch: bool) -> Iterator[None]:
    generators = [parts.generators.for_layers] + [torch.default_generator] * draws_from_torch
    states = [(generator, generator.get_state()) for generator in generators]
    # A traced `forward` changes no buffer itself, but fastsb's layers and torch's norms do.
    layers = [m for m in parts.model.modules() if isinstance(m, _WITH_STATISTICS)]
    buffers = [(b, b.clone()) for layer in layers for b in layer.buffers(recurse=False)]
    try:
        with torch.no_grad(), drawing_from(parts.generators.for_layers):
            yield
    finally:
        for generator, state in states:
            generator.set_state(state)
        for buffer, values in buffers:
            buffer.data.copy_(values)


def _check_against_modules(parts: StepParts, fused: Elbo, graph: Graph) -> None:
    """Compare the routes' losses on some rows, under the same random numbers."""
    rows = min(_TRIAL_ROWS, round(parts.typical_rows))
    x, y = (map_rows(lambda t: t[:rows].contiguous(), part) for part in parts.example)
    has_dropout = any(node.is_random and node.module is None for node in graph.nodes)

    def of_modules(x: Inputs, y: Tensor, kl_weight: float) -> tuple[Tensor, Tensor]:
        """Return the modules' loss.

        Unlike the general route, this takes no shortcut that relies on the trace.
        """
        draws = run_samples(parts.model, x, parts.num_samples, parts.likelihood._select)
        kl = total_kl(find_variational(parts.model), kl_weight)
        return parts.likelihood(draws, y) + kl, kl

    results = []
    for elbo in (of_modules, fused):
        with _without_effects(parts, has_dropout):
            try:
                results.append([float(term) for term in elbo(x, y, 1e-3)])
            except (ValueError, RuntimeError) as error:  # The general route will report this error.
                raise UnsupportedError(f"a trial step failed ({error})") from error
    for general, ours in zip(*results, strict=True):
        if not math.isclose(general, ours, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE):
            raise UnsupportedError(f"a trial's loss was {ours:g} when fused, and else {general:g}")


def _traced(parts: StepParts) -> tuple[Graph, FusedLikelihood]:
    model = parts.model
    if isinstance(model, Enumerable):
        raise UnsupportedError(f"the loss of a {type(model).__name__} sums over its networks")
    if not all(map(has_rows, _compat.tree_leaves(parts.example[0]))):
        raise UnsupportedError("x holds something other than tensors with rows")
    options = {"num_samples": parts.num_samples} if takes_num_samples(model) else {}
    graph = trace_call(model, parts.example[0], **options)
    likelihood = _described(parts.likelihood, graph)
    _check_ownership(parts, graph)
    return graph, likelihood


def _traced_step(parts: StepParts) -> NetworkStep | ChainStep:
    _check_tensors(parts)
    graph, likelihood = _traced(parts)
    is_gated = any(isinstance(node.target, GatedLayer) for node in graph.nodes)
    step = (_chain_step if is_gated else _network_step)(parts, graph, likelihood)
    if step.loss.kernel is None:
        raise UnsupportedError(
            "two stacks share their sticks, or blocks with batch norm follow a draw of num_samples"
        )
    _check_against_modules(parts, step.elbo, graph)
    return step


def described_step(parts: StepParts) -> NetworkStep:
    """Return a step whose description is known to be right, on any backend."""
    graph, likelihood = _traced(parts)
    step = _network_step(parts, graph, likelihood)
    _check_against_modules(parts, step.elbo, graph)
    return step


def fused_or_general_step(parts: StepParts) -> Step:
    """Return the fused step, or else the general one with the reason."""
    step: NetworkStep | ChainStep
    if isinstance(parts.model, Fusable) and (likelihood := parts.likelihood._as_fused()):
        step = NetworkStep(parts, parts.model._as_network(), likelihood)
    else:
        try:
            step = _traced_step(parts)
        except UnsupportedError as reason:
            return GeneralStep(parts, str(reason))
    if parts.replicas.size > 1:
        return GeneralStep(parts, "the processes average their gradients", step.elbo)
    if step.loss.kernel is None or parts.optimizer.cpu_update is None:
        return GeneralStep(parts, "a fused step needs float32 parameters on a CPU", step.elbo)
    return step
