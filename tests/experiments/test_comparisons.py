"""The verdicts of the image, continual-learning and compression studies, on made-up results."""

from importlib import import_module

import numpy as np
import pytest

from fastsb.experiments import reproduce
from fastsb.experiments.findings import mnist
from fastsb.experiments.findings._comparisons import doubling, matches
from fastsb.experiments.findings._published import AUROC, COSTS, VGG
from fastsb.experiments.report import _ready
from fastsb.experiments.studies.fitting import LONGER
from tests.experiments.test_findings import runs


def verdicts(study, result, preset="paper"):
    """`result(group, setting, wobble)` stands for a job's. The wobble is a little seed noise."""
    results = {}
    for job in reproduce.plan([study], preset)[study]:
        if job.defaults or job.follow_up:
            continue
        made = result(*job.label.split(", "), 1 + 1e-3 * np.sin(job.seed + len(job.label)))
        results.setdefault(job.label, {})[job.seed] = made
    found = import_module(f"fastsb.experiments.findings.{study}").read(results)
    return [outcome.holds for outcome in found.outcomes]


def test_a_method_matches_if_its_interval_ends_within_a_tenth_behind():
    rival = {"it": runs(loss=[-1, -1, -1])}
    cases = [0.5, 0.5, 0.6], [1.05, 1.05, 1.06], [1.5, 1.4, 1.6], [0.5, 1, 3], [0.5]
    found = [matches(runs(loss=-np.array(case)), rival, {"loss": "loss"}) for case in cases]
    assert [outcome.holds for outcome in found] == [True, True, False, None, None]
    assert found[2].evidence == "In loss it is in place 2 of 2; clearly behind it."
    noisy = matches(runs(loss=[-1.05, -1.05, -1.1]), rival, {"loss": "loss"})  # 7% ± 7% behind
    assert noisy.holds is None
    assert noisy.evidence == "In loss it is in place 2 of 2; too noisy to tell against it."


@pytest.mark.parametrize(
    ("error", "kept", "undertrained"), [(0.096, 0.25, False), (0.09, 0.3, True), (0.1, 0.19, True)]
)
def test_undertraining_shows_in_the_longer_run(error, kept, undertrained):
    usual = runs(validation=[{"error": 0.1}], kept=[0.3])
    longer = runs(validation=[{"error": error}], kept=[kept])
    assert doubling({"probe": usual, LONGER: longer}, "probe")[0] is undertrained


def test_a_table_waits_for_all_its_methods_and_holds_up_no_other():
    results = {"a, x": runs(v=[1]), "a, y": runs(v=[1]), "b, x": runs(v=[1, 2]), "b, y": {}}
    assert [*_ready(results, by_group=True)] == ["a, x", "a, y"]
    assert _ready(results, by_group=False) == {}


def image_result(name, setting, wobble, error=0.1, seconds=(20, 1)):
    ours = setting == "adaptive"
    costs = np.array(COSTS.get((name, setting), seconds)) * wobble
    result = {"error": error * wobble, "log_likelihood": -error * wobble, "ece": error * wobble}
    result |= dict(zip(("epoch_seconds", "prediction_seconds"), costs, strict=True))
    result |= {"eager": {key: 2 * value for key, value in result.items()}}
    result |= {"last_maps": (29 if ours else 256) * wobble, "all_maps": 300}
    if name in ("mnist", "cifar10"):
        height = {"ensemble": 0.9, "adaptive": 0.8}.get(setting, 0.7) * wobble
        result |= {"auroc": AUROC.get((name, setting), [0.9])[0], "rejection": [height] * 20}
    return result | {"validation": {"error": error}, "familiar_share": 0.5, "depth": 3}


def test_the_published_image_figures_reproduce_their_claims():
    assert verdicts("images", image_result) == [True] * 14

    def worse(name, setting, wobble):
        result = image_result(name, setting, wobble, 0.2 if setting == "adaptive" else 0.1)
        if setting == "adaptive":
            result |= {"epoch_seconds": 500 * wobble, "prediction_seconds": 50 * wobble}
            result |= {"last_maps": 300} | {"auroc": 0.6, "rejection": [0.1] * 20}
        return result | {
            "auroc": result.get("auroc", 0.9),
            "rejection": result.get("rejection", [0.5] * 20),
        }

    assert verdicts("images", worse) == [False] * 14


def test_an_undertrained_or_missing_set_is_not_ranked():
    def result(name, setting, wobble):
        return image_result(
            name, setting, wobble, 0.1 - 0.02 * (setting == LONGER and name != "mnist")
        )

    assert verdicts("images", result, "cpu")[:4] == [True, None, None, None]


@pytest.mark.parametrize(
    ("study", "trend", "expected"),
    [
        *(("width", 0, [True, False]), ("width", -1, [False, True])),
        *(("truncation", 0, [True, True]), ("truncation", 1, [False, False])),
        *(("image_samples", -1, [True, True]), ("image_samples", 1, [False, False])),
    ],
)
def test_the_effect_of_a_size(study, trend, expected):
    def result(name, setting, wobble):
        value = wobble * float(setting.split(" = ")[1]) ** trend if trend else 1.0
        made = image_result(name, setting, 1, value, (value, value)) | {"live_units": 1}
        return made | {
            "keep_rates": [value],
            "validation_losses": [value],
            "shares": [0],
            "rates": [[1]],
        }

    assert verdicts(study, result) == expected


@pytest.mark.parametrize(("ours", "growth"), [(0.95, 1), (0.6, 0)])
def test_continual_learning(ours, growth):
    def result(_, method, wobble):
        accuracy = (ours if method == "adaptive" else 0.9) * wobble
        sizes = [{"depth": 2, "live_units": (100 + growth * t) * wobble} for t in range(5)]
        made = {"accuracy": [[accuracy] * (t + 1) for t in range(5)], "sizes": sizes, "chosen": {}}
        return made | {"average_accuracy": accuracy, "forgetting": 1 - accuracy}

    assert verdicts("continual", result) == [bool(growth)] * 4


@pytest.mark.parametrize("worse", [False, True])
def test_compression(worse):
    def result(_, method, wobble):
        error, kept, _ = VGG.get(method, VGG["bc_ghs"])
        kept *= wobble * (2 if worse and method == "sb_lwta_2" else 1)
        layers = [{"shape": [2, 2], "bits": 9 + worse, "precision": 5}]
        made = {"error": error / 100, "kept": kept / 100, "mean_bits": 9, "layers": layers}
        return made | {"unpruned_error": 0.1, "kl_weight": 1, "validation": {"error": 0.1}}

    assert verdicts("compression", result) == [not worse] * 4
    assert verdicts("compression", result, "cpu")[:2] == [None, None]


def test_a_narrow_short_run_refutes_no_claim_about_images():
    def result(name, setting, wobble):
        error = 0.2 if setting == "adaptive" else 0.1
        return image_result(name, setting, wobble, error) | {"preset": "cpu"}

    assert False not in verdicts("images", result, "cpu")


@pytest.mark.parametrize(
    ("aurocs", "epochs", "holds"),
    [
        ([0.95, 0.96, 0.94], 4, True),
        ([0.86, 0.99, 0.92], 50, None),
        ([0.91, 0.92, 0.915], 50, None),  # The published spread alone covers this gap.
        ([0.7, 0.71, 0.72], 50, False),
        ([0.7, 0.71, 0.72], 16, None),
    ],
)
def test_the_auroc_is_judged_with_the_noise_on_both_sides(aurocs, epochs, holds):
    run = image_result("mnist", "adaptive", 1) | {
        "validation_losses": [1] * epochs,
        "live_units": 1,
    }
    results = {"mnist": {seed: run | {"auroc": auroc} for seed, auroc in enumerate(aurocs)}}
    assert mnist.read(results).outcomes[0].holds is holds


@pytest.mark.parametrize(
    ("size", "excess", "holds"), [(2, 1, True), (2, 1.3, False), (99, 1, None)]
)
def test_compression_is_compared_along_curves(size, excess, holds):
    """Further along the same curve, a model keeps more weights and is no worse."""

    def result(_, setting, wobble):
        method, factor = setting.split(" x ")
        is_ours = method == "sb_lwta_2"
        kept = 0.002 * (size if is_ours else 1) / float(factor)
        error = (0.02 - 0.003 * np.log(kept)) * wobble * (excess if is_ours else 1)
        return {"kept": kept, "error": error, "kl_weight": 1}

    assert verdicts("tradeoff", result) == [holds]
