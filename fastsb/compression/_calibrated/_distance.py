"""The distance of a model's outputs from the original's, which needs no labels."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastsb.compression._calibrated._padding import real_positions
from fastsb.compression._other_outputs import float_outputs
from fastsb.nn import Inputs, call, main_output

_FEWEST_WORDS, _LEAST_LOGIT = 16, -1e4


def masked_outputs(model: nn.Module, x: Inputs, output: object) -> list[tuple[Tensor, Tensor]]:
    """Return each floating-point output with where it counts, which is not at padding or -inf.

    The logits of words count together, so their mask is (B, T, 1).
    """
    pairs = []
    for tensor in dict.fromkeys(float_outputs(output)):
        real = real_positions(model, x, output, tensor)
        if is_over_words(model, output, tensor):
            counts = torch.ones_like(tensor[..., :1], dtype=torch.bool)
        else:
            counts = tensor.detach().abs() < torch.finfo(tensor.dtype).max ** 0.5
        pairs.append((tensor, counts if real is None else counts & real))
    return pairs


def variance(values: Tensor, counts: Tensor) -> Tensor:
    """Return the variance of an output.

    An output that hardly varies is measured by its size instead.
    """
    values, count = torch.where(counts, values.detach(), 0), counts.sum().clamp(min=1)
    square = values.square().sum() / count
    spread = square - (values.sum() / count).square()
    return torch.where(spread > 1e-5 * square, spread, square).clamp(min=1e-12)


def is_over_words(model: nn.Module, output: object, tensor: Tensor) -> bool:
    """Return whether the tensor is the logits, for each token, of the model's own vocabulary."""
    sizes = {m.num_embeddings for m in model.modules() if isinstance(m, nn.Embedding)}
    is_main = tensor is main_output(output) and tensor.dim() == 3
    widths = {m.embedding_dim for m in model.modules() if isinstance(m, nn.Embedding)}
    return is_main and tensor.shape[2] in sizes - widths and tensor.shape[2] >= _FEWEST_WORDS


def row_distances(original: nn.Module, x: Inputs, got: object, expected: object) -> Tensor:
    """Return each row's part (B,) in the distance, whose mean over the rows is that of the batch.

    For each output it is the mean squared change over the variance, or for a language model's
    logits the KL divergence for each token. The outputs count alike.
    """
    parts, ours = [], dict.fromkeys(float_outputs(got))
    for output, (reference, counts) in zip(
        ours, masked_outputs(original, x, expected), strict=True
    ):
        if is_over_words(original, expected, reference):
            logs = [t.clamp(min=_LEAST_LOGIT).log_softmax(2) for t in (output, reference)]
            divergences = F.kl_div(logs[0], logs[1], reduction="none", log_target=True)
            changes = torch.where(counts, divergences.sum(2, keepdim=True), 0)
        else:
            changes = torch.where(counts, output - reference, 0).square() / variance(
                reference, counts
            )
        parts.append(
            changes.reshape(len(output), -1).sum(1) * len(output) / counts.sum().clamp(min=1)
        )
    return torch.stack(parts).mean(0)


@torch.no_grad()
def distance(model: nn.Module, original: nn.Module, batches: Iterable[Inputs]) -> float:
    parts = [row_distances(original, x, call(model, x), call(original, x)) for x in batches]
    return float(torch.cat(parts).mean())


def random_projection(
    model: nn.Module, x: Inputs, output: object, generator: torch.Generator
) -> Tensor:
    """Return a number whose gradient g has the distance's Gauss-Newton matrix as E[g gᵀ]."""
    terms = []
    for tensor, counts in masked_outputs(model, x, output):
        if not tensor.requires_grad:
            continue
        share = len(tensor) / counts.sum().clamp(min=1)
        if is_over_words(model, output, tensor):
            # The slopes are the gradient of the loss of a word that is drawn from the model.
            slopes = tensor.detach().softmax(2)
            levels = torch.rand(counts.shape, generator=generator, device="cpu").to(tensor)
            words = torch.searchsorted(slopes.cumsum(2), levels).clamp(max=tensor.shape[2] - 1)
            slopes.scatter_add_(2, words, -torch.ones_like(levels)).mul_(
                counts * (share / 2).sqrt()
            )
            terms.append(tensor.flatten() @ slopes.flatten())
        else:
            noise = torch.randn(tensor.shape, generator=generator, device="cpu").to(tensor)
            scale = (share / variance(tensor, counts)).sqrt()
            terms.append((torch.where(counts, tensor, 0) * noise).sum() * scale)
    return torch.stack(terms).sum()
