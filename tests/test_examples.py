import re

import pytest

from tests.helpers import needs_data, python
from tests.pytorch.test_distributed import torchrun


@needs_data
@pytest.mark.long
@pytest.mark.full
def test_concrete_reaches_an_rmse_of_five():
    shown = python("examples/concrete.py").stdout
    assert shown.count("split") == 5
    assert float(re.search(r"mean RMSE ([\d.]+)", shown)[1]) <= 5.0


@pytest.mark.parametrize("name", ["own_model", "own_block"])
@pytest.mark.full
def test_the_digit_classifiers_learn(name):
    shown = python(f"examples/{name}.py").stdout
    assert "keep rates" in shown
    assert float(re.search(r"test accuracy ([\d.]+)", shown)[1]) > 0.93


@pytest.mark.full
def test_a_net_on_signals():
    shown = python("examples/signals.py", "--epochs", 3).stdout
    assert float(re.search(r"test accuracy ([\d.]+)", shown)[1]) > 0.95
    assert "reloaded: the same True" in shown


@pytest.mark.long
@pytest.mark.full
def test_a_pretrained_encoder(tmp_path):
    pytest.importorskip("transformers")
    shown = python("examples/pretrained_encoder.py", "--out", tmp_path).stdout
    assert float(re.search(r"test accuracy ([\d.]+)", shown)[1]) > 0.9
    assert "draws (4, 280, 2)\nreloaded: the same True" in shown
    assert 1 <= int(re.search(r"layers: depth (\d)", shown)[1]) <= 6
    assert (tmp_path / "encoder.onnx").exists()


@pytest.mark.long
@pytest.mark.full
def test_training_in_two_processes():
    errors = re.findall(r"test RMSE ([\d.]+)", torchrun("examples/multi_process.py").stdout)
    assert [float(error) < 0.4 for error in errors] == [True, True]  # a constant scores about 1
