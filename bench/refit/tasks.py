"""Four trained models, each with inputs to calibrate on and a score. Needs transformers.

With `development`, a task is scored on training rows that it is not calibrated on.
"""

import csv
import gzip
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
import transformers
from scipy.stats import spearmanr
from torch import Tensor, nn

from bench.convert.tasks import ENCODER, TASKS, accuracy
from fastsb.nn import Inputs, main_output

CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
LANGUAGE_MODEL = "distilbert/distilgpt2"
Run = Callable[..., object]
_DEVELOPMENT_ROWS = 500


class Task(NamedTuple):
    """`inputs` returns so many calibration rows, and `rows` has the scored ones, one by one."""

    model: nn.Module
    inputs: Callable[[int], Inputs]
    score: Callable[[Run], float]
    rows: list[Inputs]


def _table(name: str, development: bool, scored: str) -> tuple[list[list[str]], list[list[str]]]:
    """Return the training rows in a random order, and the rows to score."""

    def read(part: str) -> list[list[str]]:
        (path,) = (Path(os.environ["FASTSB_DATA"]) / name).glob(f"{part}.*.gz")
        with gzip.open(path, "rt") as file:
            if path.name.endswith(".tsv.gz"):
                return [line.rstrip("\n").split("\t") for line in file]
            return [*csv.reader(file)]

    train = read("train")
    train = [
        train[i] for i in torch.randperm(len(train), generator=torch.Generator().manual_seed(0))
    ]
    return (
        (train[:-_DEVELOPMENT_ROWS], train[-_DEVELOPMENT_ROWS:])
        if development
        else (train, read(scored))
    )


def _encoder(name: str) -> Callable[[list[str]], dict[str, Tensor]]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    options = {"padding": True, "return_tensors": "pt", "return_token_type_ids": False}
    return lambda texts: dict(tokenizer(texts, **options))


def _batches(
    encode: Callable[[list[str]], Inputs], texts: list[str]
) -> tuple[list[Inputs], Tensor]:
    """Return batches of texts of like length, and the place of each text among their rows."""
    order = torch.tensor([*map(len, texts)]).argsort()
    return [encode([texts[i] for i in part]) for part in order.split(16)], order.argsort()


def sentiment(development: bool, folder: Path) -> Task:
    """The score is the accuracy on SST-2's development set, which is the usual test."""
    (train, scored), encode = _table("sst2", development, "dev"), _encoder(CLASSIFIER)
    rows, y = (
        [encode([text]) for text, _ in scored],
        torch.tensor([int(label) for _, label in scored]),
    )

    @torch.no_grad()
    def score(run: Run) -> float:
        logits = torch.cat([main_output(run(**row)) for row in rows])
        return 100 * float((logits.argmax(1) == y).double().mean())

    model = transformers.AutoModelForSequenceClassification.from_pretrained(CLASSIFIER).eval()
    return Task(model, lambda count: encode([text for text, _ in train[:count]]), score, rows)


class SentenceEncoder(nn.Module):
    """It pools and normalises as sentence-transformers does."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = transformers.AutoModel.from_pretrained(ENCODER, add_pooling_layer=False)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        states = self.encoder(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        return F.normalize((states * attention_mask[..., None]).sum(1), dim=1)


def similarity(development: bool, folder: Path) -> Task:
    """The score is Spearman's correlation on STS-B's test set, times 100."""
    (train, scored), encode = _table("stsb", development, "test"), _encoder(ENCODER)
    batches, places = _batches(encode, [text for row in scored for text in row[:2]])

    @torch.no_grad()
    def score(run: Run) -> float:
        pairs = torch.cat([main_output(run(**x)) for x in batches])[places].unflatten(0, (-1, 2))
        return 100 * spearmanr(pairs.prod(1).sum(1), [float(row[2]) for row in scored]).statistic

    texts = [row[number % 2] for number, row in enumerate(train)]
    return Task(SentenceEncoder().eval(), lambda count: encode(texts[:count]), score, [])


def images(development: bool, folder: Path) -> Task:
    """The model is the ResNet-18 of `bench.convert`, and the score its accuracy on CIFAR-10."""
    task = TASKS["ResNet-18"]
    train, validation = task.split()
    scored = validation if development else task.data(True)
    return Task(
        task.trained(folder), lambda count: train[0][:count], lambda run: accuracy(run, scored), []
    )


def language(development: bool, folder: Path) -> Task:
    """The score is the perplexity of each token of the first 500 of SST-2's test sentences."""
    (train, scored), encode = _table("sst2", development, "test"), _encoder(LANGUAGE_MODEL)
    batches = _batches(encode, [text for text, _ in scored[:500]])[0]

    @torch.no_grad()
    def score(run: Run) -> float:
        losses = []
        for x in batches:
            logits, counts = main_output(run(**x))[:, :-1], x["attention_mask"][:, 1:].bool()
            losses.append(
                F.cross_entropy(logits[counts], x["input_ids"][:, 1:][counts], reduction="none")
            )
        return float(torch.cat(losses).mean().exp())

    model = transformers.AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL).eval()
    return Task(model, lambda count: encode([text for text, _ in train[:count]]), score, [])


BUILDERS = {
    "DistilBERT": sentiment,
    "MiniLM": similarity,
    "ResNet-18": images,
    "distilgpt2": language,
}
