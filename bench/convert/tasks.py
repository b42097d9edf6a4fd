"""Two pretrained models, each fine-tuned once on a public data set. Needs transformers."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor, nn

import fastsb
from fastsb.nn import call, count_rows, main_output, split_rows, take_rows
from fastsb.training import CategoricalLikelihood, fit

Pair = tuple[Any, Tensor]
ENCODER, TOKENS = "sentence-transformers/all-MiniLM-L6-v2", 20
_QUESTIONS = "ABBR", "DESC", "ENTY", "HUM", "LOC", "NUM"


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm2d(outputs), nn.BatchNorm2d(outputs)
        shortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential(*shortcut[: 2 * (stride > 1)])

    def forward(self, h: Tensor) -> Tensor:
        return F.relu(self.downsample(h) + self.bn2(self.conv2(F.relu(self.bn1(self.conv1(h))))))


class ResNet18(nn.Module):
    """With the names of timm's checkpoint."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(BasicBlock(max(width // 2, 64), width), BasicBlock(width, width))
            for width in (64, 128, 256, 512)
        )
        self.fc = nn.Linear(512, 10)

    def forward(self, x: Tensor) -> Tensor:
        h = F.max_pool2d(F.relu(self.bn1(self.conv1(x))), 3, 2, 1)
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(h)))).mean((2, 3)))


def resnet() -> nn.Module:
    model, state = (
        ResNet18(),
        load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")),
    )
    model.load_state_dict(state | model.fc.state_dict(prefix="fc."))
    return model


def encoder() -> nn.Module:
    from transformers import AutoModelForSequenceClassification

    return AutoModelForSequenceClassification.from_pretrained(ENCODER, num_labels=len(_QUESTIONS))


@functools.cache
def cifar(test: bool) -> Pair:
    x, y = map(torch.as_tensor, fastsb.datasets.load_cifar10()[2 * test : 2 * test + 2])
    return ((x / 255 - 0.45) / 0.225).contiguous(memory_format=torch.channels_last), y.long()


@functools.cache
def trec(test: bool) -> Pair:
    """Li and Roth's questions with their six coarse classes, as NLTK's corpus `qc` has them."""
    from transformers import AutoTokenizer

    path = Path(os.environ["FASTSB_DATA"]) / "trec" / ("test.txt" if test else "train.txt")
    rows = [line.split(" ", 1) for line in path.read_text("latin-1").splitlines()]
    options = {"padding": "max_length", "truncation": True, "return_token_type_ids": False}
    tokenizer = AutoTokenizer.from_pretrained(ENCODER)
    x = tokenizer([text for _, text in rows], max_length=TOKENS, return_tensors="pt", **options)
    return dict(x), torch.tensor([_QUESTIONS.index(label.split(":")[0]) for label, _ in rows])


def rows_of(pair: Pair, rows: Any) -> Pair:
    return take_rows(pair[0], rows), pair[1][rows]


def shuffled(pair: Pair, seed: int) -> Pair:
    order = torch.randperm(count_rows(pair[0]), generator=torch.Generator().manual_seed(seed))
    return rows_of(pair, order)


@torch.no_grad()
def accuracy(model: nn.Module, pair: Pair) -> float:
    out = torch.cat([main_output(call(model.eval(), x)) for x in split_rows(pair[0], 250)])
    return 100 * float((out.argmax(1) == pair[1]).double().mean())


class Task(NamedTuple):
    """`budget` is the number of rows that a method trains on, once each, while it prunes."""

    name: str
    pretrained: Callable[[], nn.Module]
    data: Callable[[bool], Pair]
    epochs: int
    lr: float
    batch_size: int
    budget: int

    def split(self) -> tuple[Pair, Pair]:
        """The training rows, and the tenth that is held out from them."""
        pair = shuffled(self.data(False), 0)
        cut = len(pair[1]) // 10
        return rows_of(pair, slice(cut, None)), rows_of(pair, slice(cut))

    def train(self, model: nn.Module, rows: Pair, **options: Any) -> None:
        options = {"epochs": 1, "batch_size": self.batch_size, "num_samples": 1} | options
        fit(model.train(), CategoricalLikelihood(), *rows, **options)

    def trained(self, folder: Path) -> nn.Module:
        torch.manual_seed(0)
        model, path = self.pretrained(), folder / f"{self.name}.fastsb"
        if not path.exists():
            self.train(model, self.split()[0], epochs=self.epochs, lr=self.lr, seed=0)
            folder.mkdir(parents=True, exist_ok=True)
            fastsb.save(model, path)
        return fastsb.load(path, into=model)

    def tuning(self, seed: int) -> dict[str, Any]:
        """Of every method's fine-tuning on all the training rows."""
        return {"epochs": 2, "batch_size": self.batch_size, "seed": seed}


TASKS = {
    task.name: task
    for task in (
        Task("ResNet-18", resnet, cifar, epochs=3, lr=2e-3, batch_size=128, budget=20_480),
        Task("MiniLM", encoder, trec, epochs=3, lr=1e-4, batch_size=32, budget=4907),
    )
}
