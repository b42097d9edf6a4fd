"""Fine-tunes a Hugging Face encoder that infers how many of its layers the task needs:
python examples/pretrained_encoder.py [--rows N] [--epochs N] [--out FOLDER]

It needs `pip install transformers 'fastsb[onnx]'`, and downloads all-MiniLM-L6-v2 (90 MB). The task
is made up: to tell whether a sentence, with its negations, praises or complains.
"""

import argparse
import itertools
import random
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import AutoModel, AutoTokenizer
from transformers.modeling_outputs import SequenceClassifierOutput

import fastsb
from fastsb.training import CategoricalLikelihood, fit, predict

NAME = "sentence-transformers/all-MiniLM-L6-v2"
OPENINGS = "", "Honestly, ", "We both thought that ", "In the end ", "As I told my sister, "
THINGS = "film", "soup", "hotel", "service", "concert", "book", "journey", "lecture"
GOOD = "good", "great", "lovely", "pleasant", "enjoyable", "impressive", "superb", "delightful"
BAD = "bad", "awful", "dull", "unpleasant", "tedious", "disappointing", "poor", "dreadful"


def reviews() -> list[tuple[str, int]]:
    found = [
        (f"{opening}the {thing} was {'not ' * negated}{word}.", int((word in GOOD) != negated))
        for opening, thing, word, negated in itertools.product(OPENINGS, THINGS, GOOD + BAD, (0, 1))
    ]
    return random.Random(0).sample(found, len(found))


class Classifier(nn.Module):
    def __init__(self, encoder: nn.Module, classes: int = 2) -> None:
        super().__init__()
        width = encoder.config.hidden_size
        self.embeddings = encoder.embeddings
        self.layers = fastsb.nn.AdaptiveDepth(encoder.encoder.layer, width)
        self.head = nn.Linear(width, classes)

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, num_samples: int | None = None
    ) -> SequenceClassifierOutput:
        """Passing `num_samples` on lets the samples share the layers in which they agree."""
        kept = attention_mask[..., None].float()
        padding = (kept.mT[:, None] - 1) * 1e9  # added to the attention's scores
        h = self.layers(self.embeddings(input_ids), num_samples, attention_mask=padding)
        return SequenceClassifierOutput(logits=self.head((h * kept).sum(-2) / kept.sum(-2)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=960, help="to train on, at most 1,000")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--out", type=Path, default=Path("build/pretrained_encoder"))
    arguments, tokenizer = parser.parse_args(), AutoTokenizer.from_pretrained(NAME)

    def collate(batch: list[tuple[str, int]]) -> tuple[dict[str, Tensor], Tensor]:
        texts, labels = zip(*batch, strict=True)
        inputs = tokenizer([*texts], padding=True, return_tensors="pt", return_token_type_ids=False)
        return inputs, torch.tensor(labels)

    torch.manual_seed(0)
    train, (x, y) = reviews()[: min(arguments.rows, 1000)], collate(reviews()[1000:])
    model, likelihood = Classifier(AutoModel.from_pretrained(NAME)), CategoricalLikelihood()
    loader = DataLoader(train, batch_size=16, shuffle=True, collate_fn=collate)
    fit(model, likelihood, loader, epochs=arguments.epochs, lr=1e-4, num_samples=1)
    print(fastsb.summary(model))

    probabilities = predict(model, likelihood, x, num_samples=4).probs
    print(f"test accuracy {(probabilities.argmax(1) == y).float().mean():.3f}")
    print("draws", tuple(fastsb.sample(model, x, 4).logits.shape))

    arguments.out.mkdir(parents=True, exist_ok=True)
    fastsb.save(model, path := arguments.out / "encoder.fastsb")
    again = fastsb.load(path, into=Classifier(AutoModel.from_pretrained(NAME)))
    print("reloaded: the same", torch.equal(again(**x).logits, model(**x).logits))
    fastsb.export_onnx(again, path := arguments.out / "encoder.onnx", x)
    print(f"exported {path}, {path.stat().st_size / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
