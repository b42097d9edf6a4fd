"""Writes a1b54ba/transformers.pt: two converted transformers, in which that release found fewer
groups or described them otherwise. Run it with that release installed."""

import sys

import torch

import fastsb
from fastsb.training import CategoricalLikelihood, fit
from tests.compression.coupled import StockTransformer, Transformer

X = torch.linspace(-30, 30, 24 * 72).sin().view(24, 2, 6, 6)


def trained(model, **options):
    gated = fastsb.convert(model, X, max_flops=0.6)
    fit(gated, CategoricalLikelihood(), X, torch.arange(24) % 3, epochs=8, seed=0, **options)
    return gated


if __name__ == "__main__":
    torch.manual_seed(0)
    stock, own = (
        trained(StockTransformer(), checkpoint=f"{sys.argv[1]}/stock.checkpoint"),
        trained(Transformer()),
    )
    with torch.no_grad():
        stored = {"state": stock.state_dict(), "pickle": own, "outputs": [stock(X), own(X)]}
        small = fastsb.compress(own, (X, torch.arange(24) % 3), budget=None)
        fastsb.save(small, f"{sys.argv[1]}/fewer_heads.fastsb")
        stored["outputs"].append(small(X))
    torch.save(stored, f"{sys.argv[1]}/transformers.pt")
