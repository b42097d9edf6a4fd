"""Fine-tuning of a pruned model, on its labels and on what a better model predicts."""

import copy
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from fastsb.compression._plain import affine_layers
from fastsb.compression._scoring import LabelledRows
from fastsb.nn import main_output
from fastsb.training import Likelihood, fit

_TEMPERATURE, _SOFT_SHARE = 4.0, 0.9


class _Distillation(Likelihood):
    """Hinton, Vinyals and Dean (2015). The targets are the labels and the teacher's logits."""

    def __init__(self, rows: LabelledRows) -> None:
        super().__init__()
        self._unsquashed = rows.unsquashed

    def log_prob(self, outputs: Any, y: tuple[Tensor, Tensor]) -> Tensor:
        logits, (labels, taught) = self._unsquashed(main_output(outputs)), y
        soft = F.cross_entropy(
            logits / _TEMPERATURE, (taught / _TEMPERATURE).softmax(1), reduction="none"
        )
        hard = F.cross_entropy(logits, labels, reduction="none")
        return -(_SOFT_SHARE * _TEMPERATURE**2 * soft + (1 - _SOFT_SHARE) * hard)


def fine_tuned(
    model: nn.Module,
    rows: LabelledRows,
    *,
    rmse: float = 1.0,
    teacher_logits: Tensor | None = None,
    input_dropout: float = 0.0,
    **options: Any,
) -> nn.Module:
    """A copy, trained with its pruned weights held at zero. The options are those of `fit`."""
    model = copy.deepcopy(model).requires_grad_().train()
    sparse = (layer.weight for layer in affine_layers(model) if not layer.weight.all())
    hooks = [weight.register_hook((weight != 0).mul) for weight in sparse]
    noisy = nn.Sequential(nn.Dropout(input_dropout), model) if input_dropout else model
    options |= {"num_samples": 1, "distributed": False, "depth_search": False}
    if teacher_logits is None:
        fit(noisy, rows.likelihood(rmse), rows.x, rows.y, **options)
    else:
        fit(noisy, _Distillation(rows), rows.x, (rows.y, teacher_logits), **options)
    for hook in hooks:
        hook.remove()
    return model
