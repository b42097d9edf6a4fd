"""The parts of the image, continual-learning and compression studies, and their paper preset."""

import base64
import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.distributions import Categorical
from torch.testing import assert_close

import fastsb
from fastsb.datasets import Split
from fastsb.experiments import reproduce
from fastsb.experiments._eager import EagerImageTrainer, conv_batched, predict_images
from fastsb.experiments.runner import JobState
from fastsb.experiments.studies import compression, continual, image_protocol, inspection
from fastsb.experiments.studies._data import COLOUR_DIGITS, DIGITS, ImageSet, load_images
from fastsb.experiments.studies.fitting import LONGER, with_overrides
from fastsb.models import METHODS, ConvNet, create
from fastsb.training import Run
from tests.training.watching import before_each_epoch

LAYOUTS = pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format], ids=str)
STUDIES = ["images", "width", "truncation", "image_samples", "continual", "compression"]


def test_channels_are_standardised_by_the_training_images():
    x = np.random.default_rng(0).integers(0, [[[10]], [[256]]], (50, 2, 4, 4)).astype(np.uint8)
    problem = ImageSet(x, np.arange(50) % 10, "cpu", standardise=True)
    assert_close(torch.std_mean(problem.x, (0, 2, 3)), (torch.ones(2), torch.zeros(2)))
    assert torch.equal(problem.inputs(x[:3]), problem.x[:3])
    assert ImageSet(x, np.arange(50) % 10, "cpu", standardise=False).x.max() == 1


def test_tasks_are_rotations_and_fixed_permutations():
    x = load_images(DIGITS).x_train
    for task, quarters in ((0, 0), (2, 1), (4, 2)):
        turned = continual.as_task(x, "rotated", task, 0).reshape(x.shape)
        assert np.array_equal(turned, np.rot90(x, quarters, (2, 3)))
    rows = [continual.as_task(x, "permuted", *key) for key in ((0, 0), (1, 0), (2, 0), (1, 1))]
    assert np.array_equal(rows[0], x.reshape(len(x), -1))
    assert len({each.tobytes() for each in rows}) == 4
    assert np.array_equal(np.sort(rows[1]), np.sort(rows[0]))
    assert np.array_equal(continual.as_task(x[5:], "permuted", 1, 0), rows[1][5:])


def test_forgetting_is_from_each_earlier_tasks_best():
    found = continual.summarise([[0.8], [0.9, 1.0], [0.6, 0.9, 0.3]])
    assert found == pytest.approx({"average_accuracy": 0.6, "forgetting": 0.2})


def test_doubt_orders_the_images_by_entropy():
    familiar = Categorical(torch.tensor([[0.99, 0.01], [0.9, 0.1], [0.6, 0.4]]))
    foreign = Categorical(torch.tensor([[0.8, 0.2]]))
    found = inspection.uncertainty(familiar, torch.tensor([0, 1, 0]), foreign)
    assert found["auroc"] == pytest.approx(2 / 3)
    assert found["rejection"][::5] == pytest.approx([2 / 4, 1 / 3, 1 / 2, 1])


@torch.no_grad()
def test_the_maps_are_those_of_the_last_layer_in_use():
    model, x = ConvNet(width=6, start_depth=2, prior=(1, 100)), torch.randn(4, 1, 8, 8)
    model(x, num_samples=20)
    stack, h = model.eval().stack, model._stem(x[:1])
    for k, rate in enumerate(stack.sticks.keep_rates()[:2]):
        y = F.leaky_relu(F.conv2d(h, stack.weight[k], stack.bias[k], padding=1))
        y = F.batch_norm(
            y, stack.running_mean[k], stack.running_var[k], stack.gain[k], stack.shift[k]
        )
        h = h + rate * y
    assert inspection.maps_in_use(model)["last_maps"] == pytest.approx(6 * (8 / 9) ** 2)
    stored = base64.b64decode(inspection.last_maps(model, x[:1])["bytes"])
    maps, best = np.frombuffer(stored, np.uint8).reshape(5, 16), y[0, y[0].std((1, 2)).argmax()]
    assert np.corrcoef(maps[0], best.flatten())[0, 1] > 0.999

    dropout = create("ibp_dropout", (1, 8, 8), width=6, depth=2)
    dropout.stack.rates.log_a[1, :2] = -10
    assert inspection.maps_in_use(dropout) == {"last_maps": 4, "all_maps": 10}


@LAYOUTS
@pytest.mark.parametrize("stack", [None, conv_batched], ids=["loop", "batched"])
def test_the_eager_network_has_fastsbs_loss_and_gradients(stack, layout, monkeypatch):
    model, x, y = ConvNet(width=6, max_depth=3), torch.randn(8, 1, 8, 8), torch.arange(8)
    masks = 0.1 + torch.rand(2, 3, 6)
    monkeypatch.setattr(model.stack.sticks, "forward", lambda _: masks)
    ours = F.cross_entropy(model(x, 2).flatten(0, 1), y.repeat(2)) + fastsb.kl_loss(model, 8)
    eager = EagerImageTrainer(model, rows=8, num_samples=2, lr=1e-3, stack=stack, layout=layout)
    theirs = eager.loss(x, y, masks)
    assert_close(theirs, ours)
    (ours + theirs).backward()
    assert_close(eager.others[0].grad, model.input.weight.grad, atol=1e-4, rtol=1e-3)
    assert_close(eager.dense[0].grad, model.dense.weight.grad, atol=1e-4, rtol=1e-3)


@LAYOUTS
def test_the_eager_prediction_is_fastsbs(layout, monkeypatch):
    model, x = ConvNet(width=6, max_depth=4, start_depth=3), torch.randn(8, 1, 8, 8)
    model(x, num_samples=5)
    masks = model.eval().stack.sticks(4).detach()
    masks[0, 0] = masks[1, 1] = 0
    monkeypatch.setattr(model.stack.sticks, "forward", lambda _: masks)
    assert_close(predict_images(model, x, masks, layout), model(x, 4).softmax(2).mean(0))


def test_jitter_crops_and_flips_in_training_alone():
    x, jitter = torch.randn(40, 3, 12, 12), compression._Jitter()
    crops = F.pad(x, (4,) * 4, "reflect").unfold(2, 12, 1).unfold(3, 12, 1).flatten(2, 3)
    out = jitter(x)[:, :, None]
    plain, flipped = ((crops == each).all((1, 3, 4)).any(1) for each in (out, out.flip(-1)))
    assert (plain | flipped).all()
    assert 0 < flipped.sum() < len(x)
    assert jitter.eval()(x) is x


def test_a_cut_fit_resumes_with_its_trace(tmp_path, monkeypatch):
    job = reproduce.plan(["images"], "quick")["images"][0]
    recipe = with_overrides(job.settings["recipe"], fit={"epochs": 3, "checkpoint_seconds": 0})
    settings, done = job.settings | {"recipe": recipe}, []
    whole = job.task(settings, 0, JobState(tmp_path / "whole", "cpu"))

    def cut_once(run):
        done.extend([len(run.history.loss)] * (run.settings.epochs == 3))
        if done == [0, 1]:
            raise KeyboardInterrupt

    with before_each_epoch(cut_once):
        with pytest.raises(KeyboardInterrupt):
            job.task(settings, 0, JobState(tmp_path / "cut", "cpu"))
        resumed = job.task(settings, 0, JobState(tmp_path / "cut", "cpu"))
    assert done == [0, 1, 1, 2]
    for key in ("rates", "shares", "validation_losses", "log_likelihood"):
        assert resumed[key] == whole[key]
    assert len(whole["rates"]) == 3


def test_a_worker_that_cannot_write_keeps_no_checkpoint(tmp_path):
    (tmp_path / "file").touch()
    assert JobState(tmp_path / "file" / "work", "cpu").checkpoint(0) is None


@pytest.mark.parametrize("preset", ["cpu", "long", "paper"])
@pytest.mark.parametrize("study", STUDIES)
def test_the_methods_of_a_table_have_the_same_epochs(study, preset):
    epochs = {}
    for job in reproduce.plan([study], preset)[study]:
        group, _, setting = job.label.partition(", ")
        own = np.sum(job.settings.get("recipe", job.settings)["fit"]["epochs"])
        epochs.setdefault(group, set()).add(own / (2 if setting == LONGER else 1))
    assert {len(each) for each in epochs.values()} == {1}


def test_the_paper_preset_has_every_set_network_and_method():
    plans = reproduce.plan(["images", "compression"], "paper")
    images, compressed = (
        {job.label for job in jobs if not job.defaults} for jobs in plans.values()
    )
    sets, networks = "mnist fashion_mnist svhn cifar10", "LeNet300 LeNet5 CifarNet VGG"
    assert images == {f"{name}, {method}" for name in sets.split() for method in METHODS}
    assert compressed == {f"{n}, {m}" for n in networks.split() for m in compression.METHODS}


class FirstStep(Exception):
    pass


def paper_jobs():
    """One for each network, since the sets of one shape and the seeds change only the numbers."""
    jobs = {}
    for study, listed in reproduce.plan(STUDIES, "paper").items():
        for job in listed:
            colour = job.settings["data"] in ("svhn", "cifar10")
            own = {
                key: v for key, v in job.settings.items() if key not in ("data", "foreign", "keep")
            }
            jobs.setdefault(
                json.dumps([colour, own]), pytest.param(job, id=f"{study}: {job.label}")
            )
    return jobs.values()


@pytest.mark.parametrize("job", paper_jobs())
@pytest.mark.full
def test_the_paper_presets_jobs_build_and_take_a_step(job, tmp_path, monkeypatch):
    def load(name):
        x, y, *_ = load_images(COLOUR_DIGITS if name in ("svhn", "cifar10") else DIGITS)
        x = x[..., :4, :4] + y[:, None, None, None].astype(np.uint8) if job.kind == "images" else x
        return Split(x[6:12], y[6:12], x[:2], y[:2])

    def first_step(run, block):
        watched = [*run.model.parameters()][:3]
        before = [parameter.clone() for parameter in watched]
        loss = take(run, block).totals[0]
        raise FirstStep(loss, not all(map(torch.equal, watched, before)))

    take = Run.step
    monkeypatch.setattr(Run, "step", first_step)
    monkeypatch.setattr(JobState, "checkpoint", lambda *_: None)
    for module in (image_protocol, continual, compression):
        monkeypatch.setattr(module, "load_images", load)
    with pytest.raises(FirstStep) as stopped:
        job.task(job.settings, job.seed, JobState(tmp_path, "cpu"))
    loss, moved = stopped.value.args
    assert np.isfinite(loss)
    assert moved


@pytest.mark.parametrize("method", ["sb_lwta_2", "bc_ghs"])
def test_a_narrow_vgg_goes_through_the_whole_study(method, tmp_path):
    jobs = reproduce.plan(["compression"], "paper")["compression"]
    settings = next(job.settings for job in jobs if job.label == f"VGG, {method}")
    epochs = [1, 1] if method == "sb_lwta_2" else 2
    settings = with_overrides(
        settings, model={"width": 4}, fit={"epochs": epochs}, tuning={"epochs": 1}
    )
    settings |= {"data": COLOUR_DIGITS, "kl_weights": [1.0]}
    result = compression.train_and_compress(settings, 0, JobState(tmp_path, "cpu"))
    assert len(result["layers"]) == 15
    assert 0 <= result["kept"] <= 1


def test_a_baselines_grid_is_chosen_on_validation_images(tmp_path):
    job = reproduce.plan(["images"], "quick")["images"][1]
    recipe = with_overrides(job.settings["recipe"], fit={"patience": 1})

    def run(*depths):
        settings = job.settings | {"recipe": recipe, "candidates": [{"depth": d} for d in depths]}
        return job.task(settings, 0, JobState(tmp_path / str(depths), "cpu"))

    best = max((run(depth) for depth in (1, 3)), key=lambda r: r["validation"]["log_likelihood"])
    for found in (run(1, 3), run(3, 1)):
        assert (found["chosen"], found["log_likelihood"]) == (
            best["chosen"],
            best["log_likelihood"],
        )
