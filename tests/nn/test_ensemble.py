"""`Ensemble` of any module, through each of the calls that take a model."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import fastsb
from fastsb.io import open_session
from fastsb.models import MLP, ConvNet
from fastsb.nn import AdaptiveDepthMLP, Ensemble
from fastsb.training import CategoricalLikelihood, GaussianLikelihood, fit, predict
from tests.training.watching import in_blocks_of, interrupting_epoch

X = torch.randn(300, 3, generator=torch.Generator().manual_seed(0))
Y = X[:, 0] * X[:, 1].sin()


class Own(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.stack, self.head = (
            nn.Linear(3, 16),
            AdaptiveDepthMLP(16, 3),
            nn.Linear(16, 1),
        )

    def forward(self, x):
        h = self.first(x)
        return self.head(self.stack(h) + h.sort(1).values)


MEMBERS = {
    "MLP": lambda: MLP(3, width=16, max_depth=3),
    "plain": lambda: nn.Sequential(nn.Linear(3, 16), nn.ReLU(), nn.Dropout(0.05), nn.Linear(16, 1)),
    "own": Own,
}


def trained(name="MLP", data=(X, Y), **options):
    torch.manual_seed(0)
    model, likelihood = Ensemble(MEMBERS[name], 3), GaussianLikelihood()
    history = fit(model, likelihood, *data, **{"epochs": 30, "seed": 0} | options)
    return model, likelihood, history


def assert_same(first, second):
    states = ([part.state_dict() for part in result[:2]] for result in (first, second))
    assert_close(*states, rtol=0, atol=0)
    assert first[2] == second[2]


@pytest.mark.parametrize("name", MEMBERS)
def test_members_learn_apart_and_disagree_far_from_the_data(name):
    model, likelihood, history = trained(name, epochs=100)
    assert history.route == ("general" if name == "own" else "fused")
    for member in model.members:
        assert (member(X)[:, 0] - Y).std() < 0.5 * Y.std()
    near, far = (predict(model, likelihood, x).mutual_information().mean() for x in (X, 10 * X))
    assert far > 2 * near


def test_members_share_one_depth_and_have_batches_of_their_own():
    model, batches = Ensemble(MEMBERS["MLP"], 3), []
    for member in model.members:
        member.register_forward_pre_hook(lambda m, x: batches.append(x[0]) if m.training else None)
    fit(model, GaussianLikelihood(), X, Y, epochs=1)
    assert len({(*batch[:, 0].sort().values.tolist(),) for batch in batches[:3]}) == 3
    (stack,) = fastsb.summary(model).stacks
    assert stack.parameters == 3 * fastsb.summary(model.members[0]).stacks[0].parameters


def test_threads_and_blocks_change_nothing():
    torch.set_num_threads(1)
    expected = trained()
    torch.set_num_threads(2)
    assert_same(trained(), expected)
    with in_blocks_of(1):
        assert_same(trained(), expected)


@pytest.mark.parametrize("epoch", [5, 27])
@pytest.mark.parametrize("rows", ["few", "many", "loader"])
@pytest.mark.long_grid
def test_a_run_resumes(tmp_path, rows, epoch):
    loader = DataLoader(TensorDataset(X, Y), 100, shuffle=True)
    data = {"few": (X[:200], Y[:200]), "many": (X, Y), "loader": (loader,)}[rows]
    options = {"checkpoint": tmp_path / "run", "checkpoint_seconds": 0}
    with interrupting_epoch(epoch), pytest.raises(KeyboardInterrupt):
        trained(data=data, **options)
    assert_same(trained(data=data, **options), trained(data=data))


def test_every_member_weighs_the_same():
    model, x = Ensemble(lambda: nn.Linear(3, 4), 3), X[:5]
    each = torch.stack([member(x) for member in model.members])
    assert_close(fastsb.sample(model, x, 3), each)
    assert_close(model.eval()(x), each.mean(0))
    for samples in (1, 100):
        probs = predict(model, CategoricalLikelihood(), x, num_samples=samples).probs
        assert_close(probs, each.softmax(2).mean(0))


def test_a_loop_of_ones_own():
    model = Ensemble(MEMBERS["MLP"], 3)
    optimizer = torch.optim.AdamW(fastsb.parameter_groups(model, lr=0.02))
    scheduler = fastsb.DepthScheduler(
        model, lambda: (model(X[200:])[:, 0] - Y[200:]) ** 2, total_steps=150, dataset_size=200
    )
    for _ in range(150):
        optimizer.zero_grad()
        draws = model(X[:200], num_samples=3)[..., 0]
        (F.mse_loss(draws, Y[:200].expand(3, -1)) + fastsb.kl_loss(model, 200)).backward()
        optimizer.step()
        scheduler.step()
    assert fastsb.kl_loss(model, 1) == fastsb.kl_loss(model.members[0], 1)
    assert (model.eval()(X[200:])[:, 0] - Y[200:]).std() < 0.5 * Y.std()


@pytest.mark.parametrize("name", MEMBERS)
def test_it_is_stored_and_copied_whole(name, tmp_path):
    model, path = trained(name)[0], tmp_path / "ensemble.fastsb"
    fastsb.save(model, path)
    (rebuilt := Ensemble(MEMBERS[name], 3)).load_state_dict(model.state_dict())
    copies = [rebuilt, pickle.loads(pickle.dumps(model)), copy.deepcopy(model)]
    copies.append(fastsb.load(path, into=Ensemble(MEMBERS[name], 3)))
    copies += [] if name == "own" else [fastsb.load(path)]
    for each in copies:
        assert_close(fastsb.sample(each, X, 6, seed=0), fastsb.sample(model, X, 6, seed=0))
        assert len([*each.parameters()]) == len([*model.parameters()])


@pytest.mark.parametrize("samples", [None, pytest.param(3, marks=pytest.mark.full), 6])
@pytest.mark.parametrize("name", ["MLP", pytest.param("plain", marks=pytest.mark.full)])
@pytest.mark.long_grid
def test_onnx(name, samples, tmp_path):
    model, path = trained(name)[0], tmp_path / "ensemble.onnx"
    for sticks in fastsb.nn.searchable_sticks(model):
        sticks.settle(2, 0.7)
    fastsb.export_onnx(model, path, num_samples=samples)
    (outputs,) = open_session(path.read_bytes()).run(None, {"input": X[:7].numpy()})
    expected = model(X[:7]) if samples is None else fastsb.sample(model, X[:7], samples, seed=0)
    assert_close(torch.from_numpy(outputs), expected, rtol=1e-4, atol=1e-4)


def test_what_it_cannot_do_is_refused(tmp_path):
    model = Ensemble(MEMBERS["MLP"], 2)
    with pytest.raises(TypeError, match="compress each of its members"):
        fastsb.compress(model, (X, Y))
    with pytest.raises(TypeError, match="put the other layers into each member"):
        fastsb.export_onnx(nn.Sequential(nn.Tanh(), model), tmp_path / "m.onnx", X, num_samples=2)


def test_images():
    x, y = torch.randn(64, 1, 6, 6), torch.arange(64) % 2
    x, model = x + y[:, None, None, None], Ensemble(lambda: ConvNet(1, 2, width=4, max_depth=2), 2)
    fit(model, CategoricalLikelihood(), x, y, epochs=30)
    assert torch.equal(predict(model, CategoricalLikelihood(), x).probs.argmax(1), y)


def test_wrong_arguments():
    sizes, layer = iter([2, 3]), nn.Linear(2, 2)
    with pytest.raises(TypeError, match="make must be a function"):
        Ensemble(layer)
    with pytest.raises(ValueError, match="a new module each time"):
        Ensemble(lambda: layer)
    with pytest.raises(ValueError, match="the same architecture"):
        Ensemble(lambda: nn.Linear(2, next(sizes)))
    with pytest.raises(ValueError, match="members must be at least 1"):
        Ensemble(lambda: nn.Linear(2, 2), 0)


def test_a_reset_gives_the_members_the_scale_that_their_constructor_does():
    net = Ensemble(lambda: MLP(400), 2)
    built = net.members[1].input.weight.std().item()
    net.reset_parameters()
    assert net.members[1].input.weight.std().item() == pytest.approx(built, rel=0.05)
