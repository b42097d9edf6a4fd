"""What the image study reads from a network: its uncertainty (E.6) and feature maps (E.8)."""

import base64
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Categorical

REJECTED = np.arange(20) / 20  # the shares of the images at which a rejection curve is read
_SHOWN_MAPS = 12


def uncertainty(
    in_distribution: Categorical, y: Tensor, out_of_distribution: Categorical
) -> dict[str, Any]:
    """How well the predictive entropy tells foreign images from familiar ones, and the accuracy on
    both together once the most uncertain are rejected. Every answer to a foreign image is wrong."""
    from sklearn.metrics import roc_auc_score

    # In float32 the entropies of confident predictions would tie.
    logits = torch.cat([in_distribution.logits, out_of_distribution.logits]).double().cpu()
    entropy, count = Categorical(logits=logits).entropy().numpy(), len(y)
    correct = np.zeros(len(entropy))
    correct[:count] = (logits[:count].argmax(1) == y.cpu()).numpy()
    kept = np.maximum(np.rint((1 - REJECTED) * len(entropy)).astype(int), 1)
    return {
        "auroc": float(roc_auc_score(np.arange(len(entropy)) >= count, entropy)),
        "rejection": (correct[entropy.argsort(kind="stable")].cumsum()[kept - 1] / kept).tolist(),
        "familiar_share": count / len(entropy),
    }


def _expected_masks(stack: Any) -> Tensor:
    """(layers in use, M)."""
    if not hasattr(stack, "sticks"):
        return stack.expected_masks().expand(stack.depth, stack.width)
    return stack.sticks(None)[0, : max(stack.sticks.depth(), 1)]


@torch.no_grad()
def maps_in_use(model: Any) -> dict[str, float]:
    """The feature maps that one pass computes, in the last layer and in all. The adaptive method
    skips the maps that a draw drops. Dropout is counted at its mean, as in the supplement."""
    masks = _expected_masks(model.stack)
    used = (masks if hasattr(model.stack, "sticks") else masks > 0).sum(1)
    return {"last_maps": float(used[-1]), "all_maps": float(used.sum())}


@torch.no_grad()
def last_maps(model: Any, image: Tensor) -> dict[str, Any]:
    """What the last layer in use adds for one image (1, C, H, W), each map spread over 0 to 255.

    These are the maps that vary most, and no more of them than a pass computes.
    """
    stack, used = model.stack, _expected_masks(model.stack)
    masks = used.new_zeros(2, *stack.weight.shape[:2])
    masks[0, : len(used)], masks[1, : len(used) - 1] = used, used[:-1]
    after, before = stack._run_layers(model._stem(image), masks)
    maps = (after - before)[0].cpu()
    count = min(max(round(maps_in_use(model)["last_maps"]), 1), _SHOWN_MAPS)
    maps = maps[maps.std((1, 2)).argsort(descending=True)[:count]]
    maps = maps - maps.amin((1, 2), keepdim=True)
    levels = (255 * maps / maps.amax((1, 2), keepdim=True).clamp(min=1e-30)).round().byte()
    return {"side": maps.shape[-1], "bytes": base64.b64encode(levels.numpy().tobytes()).decode()}
