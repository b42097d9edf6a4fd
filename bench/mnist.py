"""Trains the paper's image network on MNIST: python -m bench.mnist

The data comes from FASTSB_DATA, or else is downloaded once.
"""

import argparse
import time

import torch

import fastsb
from fastsb._metrics import class_scores
from fastsb.datasets import load_mnist
from fastsb.models import ConvNet
from fastsb.training import CategoricalLikelihood, fit, predict


def main(options: argparse.Namespace) -> None:
    start = time.monotonic()
    x, y, x_test, y_test = map(torch.as_tensor, load_mnist())
    if options.validate:
        x, y, x_test, y_test = x[:-6000], y[:-6000], x[-6000:], y[-6000:]
    x, y, x_test, y_test = (t[: options.images] for t in (x, y, x_test, y_test))
    std, mean = torch.std_mean(x.float())

    torch.manual_seed(options.seed)
    # Cold masks and a steep prior leave few filters live past the layers that are in use.
    model = ConvNet(
        width=64, max_depth=10, prior=(1.1, 10.0), temperature=0.1, start_depth=options.start_depth
    ).to(options.device)
    likelihood = CategoricalLikelihood()
    fit(
        *(model, likelihood, (x - mean) / std, y),
        epochs=options.epochs,
        batch_size=32,
        num_samples=5,
        lr=options.lr,
        weight_decay=0.01,
        depth_search=False,
    )
    predictive = predict(model, likelihood, (x_test - mean) / std, num_samples=10)
    scores = class_scores(predictive.logits.cpu(), y_test)

    print(fastsb.summary(model))
    print(
        f"{'validation' if options.validate else 'test'} error {scores.error:.2%}, "
        f"log-likelihood {scores.log_likelihood:.4f}, ECE {scores.ece:.4f}, "
        f"{(time.monotonic() - start) / 60:.1f} minutes"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--lr", type=float, default=5e-3)
    parser.add_argument("--start-depth", type=int, default=3, help="sticks that start open")
    parser.add_argument("--images", type=int, help="use only this many, for a quick look")
    parser.add_argument("--validate", action="store_true", help="score 6,000 training images")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    main(parser.parse_args())
