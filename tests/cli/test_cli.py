import re

import matplotlib.image
import pytest

from fastsb.cli import main
from fastsb.kernels.cpu import native


def test_info(capsys):
    assert main(["info"]) == 0
    shown = capsys.readouterr().out
    assert re.search(rf"backend +cpu .*\ninstruction set +{native.active_isa()} .*\nthreads", shown)


@pytest.mark.long
@pytest.mark.full
def test_demo(capsys, tmp_path):
    assert main(["demo", "-o", str(tmp_path / "figure.png")]) == 0
    shown, warned = capsys.readouterr()
    assert not warned
    assert len(re.findall(r"depth \d+", shown)) == 4
    assert float(re.search(r"400 points.*RMSE ([\d.]+)", shown)[1]) < 0.13
    assert float(re.search(r"accuracy ([\d.]+)", shown)[1]) > 0.95
    assert re.search(r"Speed-up: [\d.]+x", shown)
    assert matplotlib.image.imread(tmp_path / "figure.png").std() > 0.05


def test_an_error_is_one_line(capsys):
    assert main(["demo", "-o", "figure.txt"]) == 1
    assert re.fullmatch(r"fastsb: the figure's extension must be .*\n", capsys.readouterr().err)
