"""Table files, model files and data sets. A rival that writes a file also waits for the disk."""

import gzip
import io
import os
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import torch
from torch import nn

import fastsb
from bench import jobs
from bench.breadth._registry import Pair, job
from fastsb import datasets, tabular
from fastsb.models import MLP

ROWS = {"csv": (53, 70_001), "parquet": (53, 300_007), "xlsx": (53, 2003)}
READERS = {"csv": pd.read_csv, "parquet": pd.read_parquet, "xlsx": pd.read_excel}
WRITERS = {"csv": "to_csv", "parquet": "to_parquet", "xlsx": "to_excel"}


def write_frame(frame: pd.DataFrame, path: str) -> str:
    getattr(frame, WRITERS[path.rpartition(".")[2]])(buffer := io.BytesIO(), index=False)
    jobs.write_durably(path, buffer.getvalue())
    return path


def read_table(rows: int, suffix: str) -> Pair:
    path = write_frame(jobs.table(rows, numbers=5), f"table.{suffix}")
    return lambda: tabular.read_table(path).frame.shape, lambda: READERS[suffix](path).shape


def write_table(rows: int, suffix: str) -> Pair:
    path = write_frame(jobs.table(rows, numbers=5), f"table.{suffix}")
    table, frame = tabular.read_table(path), READERS[suffix](path)
    added = pd.DataFrame({"prediction": np.random.default_rng(0).normal(size=rows)})

    def ours() -> str:
        tabular.write_table(table, added, f"ours.{suffix}")
        return f"ours.{suffix}"

    return ours, lambda: write_frame(frame.join(added), f"theirs.{suffix}")


def same_tables(*paths: str) -> bool:
    ours, theirs = (READERS[path.rpartition(".")[2]](path) for path in paths)
    return ours.shape == theirs.shape and np.allclose(
        ours["prediction"], theirs["prediction"], 1e-4
    )


for suffix, sizes in ROWS.items():
    job("files", f"`read_table` of {suffix}", "pandas", sizes, suffix=suffix)(read_table)
    job("files", f"`write_table` of {suffix}", "pandas", sizes, same_tables, suffix=suffix)(
        write_table
    )


@job("files", "`read_table` and `split_target`", "pandas", ROWS["csv"])
def split_target(rows: int) -> Pair:
    path = write_frame(jobs.table(rows, numbers=5), "table.csv")

    def theirs() -> pd.Series:
        return pd.read_csv(path, dtype={"region": "category"}).dropna(subset="y").pop("y")

    return lambda: tabular.split_target(tabular.read_table(path), "y")[1], theirs


WIDTHS = 19, 701


def same_weights(*models: nn.Module) -> bool:
    return all(map(torch.equal, *(model.state_dict().values() for model in models)))


def save_state(model: nn.Module) -> str:
    torch.save(model.state_dict(), buffer := io.BytesIO())
    jobs.write_durably("theirs", buffer.getvalue())
    return "theirs"


def load_state(width: int) -> nn.Module:
    model = MLP(5, width=width, max_depth=7, device="meta")
    model.load_state_dict(torch.load("theirs"), assign=True)
    return model.eval()


def same_files(ours: str, _: str) -> bool:
    model = fastsb.load(ours)
    return same_weights(model, load_state(model.stack.features))


@job("files", "`save` of a network", "`torch.save` of its state", WIDTHS, same_files)
def save(width: int) -> Pair:
    model = MLP(5, width=width, max_depth=7)
    return lambda: fastsb.save(model, "ours") or "ours", lambda: save_state(model)


@job("files", "`load` of a network", "`torch.load` of its state", WIDTHS, same_weights)
def load(width: int) -> Pair:
    fastsb.save(model := MLP(5, width=width, max_depth=7), "ours")
    save_state(model)
    return lambda: fastsb.load("ours"), lambda: load_state(width)


in_this_folder = mock.patch.dict(os.environ, FASTSB_DATA=".")


@job("files", "`load_uci`", "NumPy", (("yacht", 308, 7), ("protein", 45_730, 10)))
def load_uci(size: tuple[str, int, int]) -> Pair:
    (name, *shape), _ = size, Path("uci").mkdir()
    np.savetxt(f"uci/{name}.txt", np.random.default_rng(0).normal(size=shape), fmt="%.4f")

    def theirs() -> np.ndarray:
        table = np.loadtxt(f"uci/{name}.txt")
        order = np.random.RandomState(1).permutation(len(table))
        train, _ = np.split(table[order], [round(0.9 * len(table))])
        return train[:, :-1]

    return in_this_folder(lambda: datasets.load_uci(name).x_train), theirs


@job("files", "`load_mnist`", "gzip and NumPy", (101, 10_007))
def load_mnist(count: int) -> Pair:
    Path("mnist").mkdir()
    pixels = np.random.default_rng(0).integers(-1000, 256, (count, 28, 28)).clip(0).astype(np.uint8)
    files = {"images-idx3": pixels, "labels-idx1": pixels[:, 0, 0] % 10}
    names = [f"mnist/{part}-{kind}-ubyte.gz" for part in ("train", "t10k") for kind in files]
    for name, values in zip(names, [*files.values()] * 2, strict=True):
        header = bytes([0, 0, 8, values.ndim]) + np.array(values.shape, ">u4").tobytes()
        Path(name).write_bytes(gzip.compress(header + values.tobytes(), 1))

    def theirs() -> np.ndarray:
        data = [gzip.decompress(Path(name).read_bytes()) for name in names]
        arrays = [np.frombuffer(part, np.uint8, offset=4 + 4 * part[3]).copy() for part in data]
        return arrays[0].reshape(-1, 1, 28, 28)

    return in_this_folder(lambda: datasets.load_mnist().x_train), theirs
