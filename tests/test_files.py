"""Atomic writes, with and without unnamed files."""

import os
import signal

import pytest
import torch

import fastsb
from fastsb import _files
from fastsb._files import write_atomically
from fastsb.training import GaussianLikelihood, fit


@pytest.fixture(params=["unnamed", "named"])
def old_file(request, tmp_path, monkeypatch):
    if request.param == "named":
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    (tmp_path / "file").write_bytes(b"old")
    return tmp_path / "file"


def contents(path):
    return {each.name: each.read_bytes() for each in path.parent.iterdir()}


def test_a_write_leaves_one_ordinary_file(old_file):
    mode = old_file.stat().st_mode
    write_atomically(old_file, [b"n", b"ew"])
    assert contents(old_file) == {"file": b"new"}
    assert old_file.stat().st_mode == mode


def test_a_failed_write_leaves_the_folder_as_it_was(old_file):
    with pytest.raises(ZeroDivisionError):
        write_atomically(old_file, (bytes(1 // n) for n in (1, 0)))
    assert contents(old_file) == {"file": b"old"}


def test_a_killed_write_leaves_no_draft(tmp_path):
    if (probe := _files._unnamed(tmp_path)) is None:
        pytest.skip("this file system has no unnamed files")
    probe.close()

    def chunks():
        yield bytes(1 << 20)
        os.kill(os.getpid(), signal.SIGKILL)

    (path := tmp_path / "file").write_bytes(b"old")
    if not (child := os.fork()):
        try:
            write_atomically(path, chunks())
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    assert contents(path) == {"file": b"old"}


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o755])
def test_a_replaced_file_keeps_its_permissions(tmp_path, mode):
    write_atomically(path := tmp_path / "file", b"old")
    path.chmod(mode)
    write_atomically(path, b"new")
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"new", mode)


def test_the_longest_name_can_be_written(tmp_path):
    write_atomically(path := tmp_path / ("n" * 255), b"data")
    assert [*tmp_path.iterdir()] == [path]


def test_a_pipe_is_neither_replaced_nor_waited_for(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    model, x = torch.nn.Linear(2, 1), torch.randn(9, 2)
    with pytest.raises(ValueError, match="got a pipe"):
        fastsb.save(model, pipe)
    with pytest.raises(ValueError, match="got a pipe"):
        fit(model, GaussianLikelihood(), x, x[:, 0], epochs=1, checkpoint=pipe)
    assert pipe.is_fifo()
