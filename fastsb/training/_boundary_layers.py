"""Puts a change of units into the weights of the layers that read x or write the outputs."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn

from fastsb.nn import VariationalModule
from fastsb.training._units import FAR_RANGE, Columns, Scaling

AFFINE = nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d
TELLING_WEIGHTS = 32  # Fewer weights may look untrained by chance.
# The root mean square of uniform values is 0.58 of their largest. Training soon lowers that.
_LEAST_UNIFORM_SPREAD = 0.45


def weight_of(layer: nn.Module) -> Tensor:
    return layer.get_parameter("weight")


def has_weights(module: nn.Module) -> bool:
    """Return whether the module is an affine layer. fastsb's gated layers count too, although their
    weights have a posterior.
    """
    weight = dict(module.named_parameters(recurse=False)).get("weight")
    return isinstance(module, (*AFFINE, VariationalModule)) and weight is not None


def can_shift(layer: nn.Module) -> bool:
    """Return whether the layer can absorb a shift of its inputs.

    A padded convolution cannot, as it would pad with other values afterwards.
    """
    is_padded = getattr(layer, "padding", "valid") not in ("valid", (0,), (0, 0), (0, 0, 0))
    return isinstance(layer, AFFINE) and layer.bias is not None and not is_padded


def looks_untrained(layer: nn.Module) -> bool:
    """Return whether the values are those of torch's initialisation, or of another uniform one."""
    weight = weight_of(layer).float()
    bound, largest = weight[0].numel() ** -0.5, float(weight.abs().max())
    if not isinstance(layer, AFFINE) or (layer.bias is not None and layer.bias.abs().max() > bound):
        return False
    if weight.numel() < TELLING_WEIGHTS:
        return largest <= bound
    is_even = weight.square().mean().sqrt() > _LEAST_UNIFORM_SPREAD * largest
    return bool(is_even) and bound / 4 < largest < 2.5 * bound


def columns_read(layer: nn.Module, inputs: Tensor) -> Columns:
    is_convolution = has_weights(layer) and weight_of(layer).dim() > 2
    by_feature = inputs.movedim(1, -1) if is_convolution else inputs
    return Columns(by_feature.reshape(-1, by_feature.shape[-1]))


def suits(layer: nn.Module, inputs: Tensor) -> bool:
    """Return whether the layer's weights bring these inputs to a usual size."""
    weight, columns = weight_of(layer).cpu().double(), columns_read(layer, inputs)
    weight = weight.reshape(*weight.shape[:2], -1)
    # The groups of a convolution are taken to be alike.
    deviation, mean = (
        t.view(-1, weight.shape[1]).mean(0) for t in (columns.deviation, columns.mean)
    )
    bias = getattr(layer, "bias", None)
    offsets = weight.sum(2) @ mean + (0 if bias is None else bias.cpu().double())
    spread = float((weight.square().sum(2) @ deviation.square()).mean().sqrt())
    return FAR_RANGE[0] < spread < FAR_RANGE[1] and bool(
        offsets.square().mean().sqrt() < FAR_RANGE[1]
    )


class Boundary(NamedTuple):
    """The layers that read one tensor of x, or that write the outputs, and their conversion."""

    layers: Sequence[nn.Module]
    scaling: Scaling
    writes_outputs: bool

    def _convert(self, scaling: Scaling) -> None:
        for layer in self.layers:
            parameters = dict(layer.named_parameters(recurse=False))
            weight, pixels = parameters["weight"], [1] * (parameters["weight"].dim() - 2)
            shift, scale = (part.to(weight.device) for part in scaling)
            if self.writes_outputs:  # A likelihood may read further outputs, which have no units.
                rows, factor = slice(len(scale)), scale[:, None]
                new = (
                    {"bias": parameters["bias"][rows] * scale + shift}
                    if "bias" in parameters
                    else {}
                )
            else:
                rows, factor = slice(None), 1 / scale.view(-1, *pixels)
                moved = (weight * factor * shift.view(-1, *pixels)).flatten(1).sum(1)
                new = {"bias": parameters["bias"] - moved} if "bias" in parameters else {}
            new["weight"] = weight[rows] * factor
            if "log_std" in parameters:
                new["log_std"] = parameters["log_std"][rows] + factor.log()
            for name, values in new.items():
                parameters[name][rows] = values

    def to_users_units(self) -> None:
        self._convert(self.scaling)

    def to_standard_units(self) -> None:
        self._convert(self.scaling.inverse())

    def parameters(self) -> list[Tensor]:
        return [p for layer in self.layers for p in layer.parameters(recurse=False)]
