import hashlib
import os
from pathlib import Path

import numpy as np
import pytest

from fastsb.datasets import UCI_NAMES, _uci, load_uci
from tests.helpers import needs_data

TABLE = np.arange(308 * 7.0).reshape(308, 7)
TEXT = "\n".join(" \t".join(map(str, row)) for row in TABLE).encode() + b"\n\n"


@needs_data
@pytest.mark.parametrize("name", UCI_NAMES)
def test_the_published_splits(name):
    stored = np.load(Path(os.environ["FASTSB_DATA"], "uci", f"{name}.npz"))
    x, y, published = stored["x"], stored["y"], stored["test_index"]
    for split, rows in enumerate(published):
        data = load_uci(name, split)
        assert np.array_equal(data.x_test, x[rows])
        assert np.array_equal(data.y_test, y[rows])
        assert np.array_equal(np.sort(data.y_train), np.sort(np.delete(y, rows)))
    with pytest.raises(ValueError, match=f"at most {len(published) - 1}"):
        load_uci(name, len(published))


@pytest.fixture
def yacht(server, monkeypatch):
    folder, url = server
    monkeypatch.setitem(_uci._SHA256, "yacht", hashlib.sha256(TEXT).hexdigest())
    monkeypatch.setattr(_uci, "_URL", url + "/{}")
    return folder / "yacht"


def test_a_download_is_checked_and_cached(yacht, tmp_path):
    cached = tmp_path / "cache/uci/yacht.txt"
    with pytest.raises(OSError, match=r"could not download.*FASTSB_DATA"):
        load_uci("yacht")
    yacht.write_bytes(TEXT[:-40])
    with pytest.raises(OSError, match="checksum"):
        load_uci("yacht")
    assert not cached.exists()
    yacht.write_bytes(TEXT)
    data = load_uci("yacht")
    assert np.array_equal(data.y_train, data.x_train[:, 0] + 6)
    cached.write_bytes(b"damaged")
    assert np.array_equal(load_uci("yacht").x_test, data.x_test)
    yacht.unlink()
    assert np.array_equal(load_uci("yacht").x_test, data.x_test)


@pytest.mark.parametrize(
    ("name", "contents"),
    [("yacht.txt", TEXT[:500]), ("yacht.txt", TEXT.replace(b"7.0", b"nan")), ("yacht.npz", b"PK")],
    ids=["short", "blanks", "not an archive"],
)
def test_a_users_copy(tmp_path, monkeypatch, name, contents):
    monkeypatch.setenv("FASTSB_DATA", str(tmp_path))
    (tmp_path / "uci").mkdir()
    (tmp_path / "uci/yacht.txt").write_bytes(b"\xef\xbb\xbf" + TEXT.replace(b"\n", b"\r\n"))
    assert load_uci("yacht").x_train.shape == (277, 6)
    (tmp_path / "uci" / name).write_bytes(contents)
    with pytest.raises(ValueError, match=f"{name} must hold"):
        load_uci("yacht")


def test_an_unknown_name_lists_the_sets():
    with pytest.raises(ValueError, match="'concrete'"):
        load_uci("cement")
