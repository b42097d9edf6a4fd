"""Inputs without rows, such as a graph, in `fit`, `predict` and `sample`."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import fastsb
from fastsb import Shared
from fastsb.training import CategoricalLikelihood, GaussianLikelihood, fit, predict

NODES = 150
FEATURES = torch.randn(NODES, 2, generator=torch.Generator().manual_seed(0))
ADJACENCY = torch.eye(NODES).roll(1, 0)
EDGES = ADJACENCY.nonzero().T
CLASSES = (ADJACENCY @ FEATURES[:, 0] > 0).long()
LABELS = CLASSES.where(torch.arange(NODES) % 3 > 0, -100)


class Graph(nn.Module):
    def __init__(self, outputs=2):
        super().__init__()
        self.input, self.head = nn.Linear(2, 8), nn.Linear(8, outputs)
        self.stack = fastsb.nn.AdaptiveDepthMLP(8, 3)

    def forward(self, x, graph, nodes=None):
        h = self.input(x.mul_(2))  # The caller's tensors must survive this.
        if graph.is_floating_point():
            h = graph @ h
        else:
            h = torch.zeros_like(h).index_add(0, graph[0], h[graph[1]])
        out = self.head(self.stack(h))
        return out if nodes is None else out[nodes]


FORMS = {
    "dense": (FEATURES, Shared(ADJACENCY)),
    "array": (FEATURES.numpy(), Shared(ADJACENCY.double().numpy())),
    "sparse": (FEATURES, ADJACENCY.to_sparse()),
    "keywords": {"x": FEATURES, "graph": ADJACENCY.to_sparse()},
    "edges": Shared((FEATURES, EDGES)),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_graph_network_learns_from_its_labelled_nodes(form):
    net, likelihood, before = Graph(), CategoricalLikelihood(), FEATURES.clone()
    fit(net, likelihood, FORMS[form], LABELS, epochs=60, lr=0.05, num_samples=2, seed=0)
    predicted = predict(net, likelihood, FORMS[form], num_samples=4).probs.argmax(1)
    assert (predicted == CLASSES)[LABELS == -100].float().mean() > 0.9
    assert torch.equal(FEATURES, before)


def test_every_form_gives_the_same_samples():
    net = Graph()
    net(FEATURES.clone(), ADJACENCY)
    expected = fastsb.sample(net, (FEATURES, ADJACENCY), 3, seed=0, chunk_size=NODES)
    for form in FORMS.keys() - {"array"}:
        assert_close(fastsb.sample(net, FORMS[form], 3, seed=0), expected)
        assert_close(fastsb.sample(net, FORMS[form], 3, seed=0, chunk_size=64), expected)


def test_an_ensemble_with_groups_validation_and_a_checkpoint(tmp_path):
    def run(graph):
        torch.manual_seed(0)
        net, x = fastsb.nn.Ensemble(Graph, 2), (FEATURES, graph.to_sparse())
        options = {"groups": torch.arange(NODES) // 5, "checkpoint": tmp_path / "run", "seed": 0}
        validation = x, CLASSES.where(LABELS == -100, -100)
        likelihood = CategoricalLikelihood()
        return fit(net, likelihood, x, LABELS, epochs=30, validation=validation, **options)

    losses = run(ADJACENCY).validation_loss
    assert losses[-1] < losses[0]
    assert run(ADJACENCY).validation_loss == losses
    with pytest.raises(ValueError, match="data"):
        run(ADJACENCY.T)


def test_a_regression_on_numbered_nodes_in_everyday_units():
    net, likelihood, y = Graph(1), GaussianLikelihood(), 5e4 + 1e4 * ADJACENCY @ FEATURES[:, 0]
    graph, nodes = (Shared(FEATURES), Shared(EDGES)), torch.arange(NODES)
    fit(net, likelihood, (*graph, nodes[:100]), y[:100], epochs=150, num_samples=1, seed=0)
    errors = predict(net, likelihood, (*graph, nodes[100:])).mean - y[100:]
    assert errors.abs().mean() < 2e3


def test_signals_on_one_graph_are_batched():
    net, sizes = Graph(1), set()
    net.register_forward_pre_hook(lambda m, x: sizes.add(len(x[0])) if m.training else None)
    x, graph = torch.randn(40, 6, 2), torch.eye(6).roll(1, 0)
    fit(net, GaussianLikelihood(), (x, Shared(graph)), graph @ x[..., :1], epochs=1, batch_size=10)
    assert sizes == {10}


@pytest.mark.parametrize("x", [(FEATURES, ADJACENCY), (FEATURES, EDGES), (FEATURES, Shared(EDGES))])
def test_a_graph_that_would_be_cut_is_refused_with_the_remedy(x):
    with pytest.raises(ValueError, match=r"fastsb\.Shared"):
        fit(Graph(), CategoricalLikelihood(), x, LABELS)


def test_a_loader_and_an_export_refuse_shared_inputs(tmp_path):
    loader = DataLoader([(FORMS["dense"], LABELS)], batch_size=None)
    with pytest.raises(TypeError, match="as a buffer"):
        fit(Graph(), CategoricalLikelihood(), loader)
    with pytest.raises(TypeError, match="as a buffer"):
        fastsb.export_onnx(Graph(), tmp_path / "net.onnx", FORMS["sparse"])
