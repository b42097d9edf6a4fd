"""What the SB-LWTA layers share: the posterior over weights and gates, and the competition."""

import math
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import Self

import torch
from torch import Tensor, nn

import fastsb.functional as SF
from fastsb import _checks, _compat
from fastsb._types import Options
from fastsb.functional import draw_gated, draw_seed, gated_weights_kl, layer_kl
from fastsb.nn._generators import current_generator, uses_expectations, winner_generator
from fastsb.nn._plain import Winners
from fastsb.nn._prunable import Prunable, scaled_layers
from fastsb.nn._variational import AnnealedModule

START_LOG_STD, START_LOGIT = -5.0, 3.0
# This multiplies the learning rate of logits and logarithms, which must move by several units where
# weights move by a tenth.
POSTERIOR_LR = 10.0
# These are the defaults of `fit` and of `DepthScheduler`. Under the whole KL term, or without a
# warm-up, the gates close before their weights have learned, and on few rows all of them do.
KL_WEIGHT, KL_WARMUP = 0.2, 0.3
GATED_ARGUMENTS = "competitors bias relu gates alpha temperature threshold weighted_kl"


class GatedLayer(AnnealedModule, Prunable):
    """The base class of the SB-LWTA layers.

    The weight's `shape` has K blocks of `competitors` rows, and `axis` is the outputs' axis of
    units.
    """

    bias: Tensor | None
    _fit_defaults: Mapping[str, float] = MappingProxyType(
        {"num_samples": 1, "lr": 2e-3, "kl_weight": KL_WEIGHT, "kl_warmup": KL_WARMUP}
    )
    _kl_scale: Tensor | None = None

    def __init__(
        self,
        shape: tuple[int, ...],
        *,
        axis: int,
        competitors: int,
        relu: bool,
        bias: bool,
        gates: bool,
        alpha: float,
        temperature: float,
        threshold: float,
        weighted_kl: bool,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        _checks.floating_dtype(dtype)
        self.competitors = _checks.integer("competitors", competitors)
        self.relu, bias = _checks.boolean("relu", relu), _checks.boolean("bias", bias)
        if shape[0] % self.competitors:
            raise ValueError(
                f"the outputs must be a multiple of competitors={competitors}, got {shape[0]}; "
                "an output layer takes competitors=1"
            )
        if self.relu and self.competitors > 1:
            raise ValueError(f"relu=True needs competitors=1, got {competitors}")
        self.alpha = _checks.positive("alpha", alpha)
        self.weighted_kl = _checks.boolean("weighted_kl", weighted_kl)
        self.threshold = _checks.number("threshold", threshold, 0.0, 1.0)
        self.pooled, self._axis, blocks = False, axis, shape[0] // self.competitors

        def parameter(*size: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(size, device=device, dtype=dtype))

        self.weight, self.log_std = parameter(*shape), parameter(*shape)
        self.register_parameter("bias", parameter(shape[0]) if bias else None)
        self.gate_logits = parameter(blocks, shape[1]) if len(shape) == 2 else parameter(blocks)
        self.log_a, self.log_b = parameter(blocks), parameter(blocks)
        self.gates = gates
        self._numbers = [_checks.positive("temperature", temperature), 0.0]
        self._place_scalars()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Start the gates open, under sticks whose product falls to about 1 / e at the last
        block.
        """
        self.weight.normal_(0, self.weight[0].numel() ** -0.5)
        self.log_std.fill_(START_LOG_STD)
        self.gate_logits.fill_(START_LOGIT)
        self.log_a.fill_(math.log(len(self.log_a)))
        self.log_b.zero_()
        if self.bias is not None:
            self.bias.zero_()

    def _place_scalars(self) -> None:
        """Keep the temperature and the winners' KL in tensors, which can change under a compiled or
        captured graph.

        They are not buffers, which DDP would overwrite between a forward and its backward pass, and
        which .half() would round.
        """
        like: Options = {"device": self.weight.device, "dtype": torch.float32}
        self._scalars = [torch.full((), value, **like) for value in (*self._numbers, 0.0)]

    def _set_scalar(self, i: int, value: float) -> None:
        """Change one of the scalars.

        On a GPU it is overwritten, since a CUDA graph reads the same memory. On a CPU it is
        replaced, so that a pending backward pass keeps its value.
        """
        if value != self._numbers[i]:
            old, self._numbers[i] = self._scalars[i], value
            with torch.inference_mode(False):
                self._scalars[i] = old.new_full((), value) if old.is_cpu else old.fill_(value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        if self._scalars[0].device != self.weight.device:
            self._place_scalars()
        return self

    @property
    def temperature(self) -> float:
        """Return the temperature of the gates and the competition in training.

        Setting it causes no recompilation.
        """
        return self._numbers[0]

    @temperature.setter
    def temperature(self, value: float) -> None:
        self._set_scalar(0, _checks.positive("temperature", value))

    @property
    def winner_kl_weight(self) -> float:
        """Return the weight on the winners' KL.

        A backward pass through the layer adds the gradient of this weight times `winner_kl`.
        """
        return self._numbers[1]

    @winner_kl_weight.setter
    def winner_kl_weight(self, value: float) -> None:
        self._set_scalar(1, _checks.number("winner_kl_weight", value, 0.0))

    @property
    def winner_kl(self) -> Tensor:
        """Return the winners' KL per row of the last training batch.

        It has no gradient, and is meant for logging.
        """
        return self._scalars[2].clone()

    @property
    def gates(self) -> bool:
        """Return whether the gates are in use.

        While they are not, every weight is used, and the gates and sticks need no gradient.
        """
        return self._gates

    @gates.setter
    def gates(self, on: bool) -> None:
        self._gates = _checks.boolean("gates", on)
        for param in self._gate_parameters():
            param.requires_grad_(self._gates)

    def _gate_parameters(self) -> list[Tensor]:
        return [self.gate_logits, self.log_a, self.log_b]

    @property
    def _competes(self) -> bool:  # type: ignore[override]
        return self.competitors > 1

    def _identity(self) -> Options:
        return {"gates": self._gates}

    def get_extra_state(self) -> Tensor:
        device = "cpu" if self.weight.is_meta else self.weight.device
        return torch.tensor(self._gates, device=device)

    def set_extra_state(self, state: Tensor) -> None:
        if bool(state) != self._gates:
            self.gates = bool(state)

    def lr_multipliers(self) -> dict[Tensor, float]:
        quick = self.log_std, *self._gate_parameters()
        return {self.weight: 1.0, **dict.fromkeys(quick, POSTERIOR_LR)}

    def _scale_kl(self, scale: float | None) -> None:
        """Set the factor on the KL term.

        It is kept in a tensor, for the reasons that `_set_scalar` gives.
        """
        old = self._kl_scale
        if scale is None or old is None or old.is_cpu:
            self._kl_scale = None if scale is None else self._scalars[0].new_full((), scale)
        else:
            old.fill_(scale)

    def kl(self, weight: float) -> Tensor:
        kl = self._kl(weight)
        return kl if self._kl_scale is None else kl * self._kl_scale.to(kl.device)

    def _kl(self, weight: float) -> Tensor:
        if not self._gates:
            return weight * gated_weights_kl(self.weight, self.log_std)
        options = {"weighted": self.weighted_kl, "alpha": _checks.positive("alpha", self.alpha)}
        return layer_kl(self.posterior(), current_generator(), weight=weight, **options)

    def posterior(self) -> tuple[Tensor, ...]:
        return self.weight, self.log_std, self.gate_logits, self.log_a, self.log_b

    def keep_probabilities(self) -> Tensor:
        """Return each gate's probability, repeated for each output, with shape (outputs, inputs) or
        (outputs,).
        """
        logits = self.gate_logits
        probabilities = logits.sigmoid() if self._gates else torch.ones_like(logits)
        return probabilities.repeat_interleave(self.competitors, 0)

    def _unit_scores(self) -> Tensor:
        """Return the gates' probabilities as their scores, after a zero that stands for closing
        none.
        """
        scores = self.keep_probabilities().flatten() if self.gates else self.weight.new_empty(0)
        return torch.cat([scores.new_zeros(1), scores])

    def _plain_layers(self, threshold: float | None) -> Iterator[nn.Module]:
        p, variance = self.keep_probabilities(), (2 * self.log_std).exp()
        p = torch.where(p < (self.threshold if threshold is None else threshold), 0, p)
        yield from scaled_layers(self, p, self._expected_bias(), variance, self.competitors)
        if self.competitors > 1:
            yield Winners(self.competitors, self._axis, self.pooled)

    def _expected_bias(self) -> Tensor | None:
        """Return the bias of a dense layer's prediction."""
        return self.bias

    def _expected(self, values: Tensor) -> Tensor:
        """Multiply `values`, whose first axis is the outputs, by the gates of a prediction."""
        if not self._gates:
            return values
        p = self.keep_probabilities()
        p = torch.where(p < self.threshold, 0, p)
        return values * p.reshape(*p.shape, *[1] * (values.dim() - p.dim()))

    def _seed(self) -> Tensor | None:
        """Draw the Philox key of this call's weights and gates, or return None if their expected
        values are wanted.
        """
        # The devices differ after load_state_dict(assign=True).
        if self._scalars[0].device != self.weight.device:
            self._place_scalars()
        exact = uses_expectations(self, None)
        return None if exact else draw_seed(self.weight, current_generator())

    def _gated(self, mean: Tensor, log_std: Tensor, seed: Tensor | None) -> Tensor:
        if seed is None:
            return self._expected(mean)
        logits = self.gate_logits if self._gates else None
        return self._draw(mean, log_std, logits, seed)

    def _draw(self, mean: Tensor, log_std: Tensor, logits: Tensor | None, seed: Tensor) -> Tensor:
        hard = logits is not None and not self.training
        return draw_gated(mean, log_std, logits, self._scalars[0], hard=hard, seed=seed)

    def _activate(self, h: Tensor) -> Tensor:
        if self.competitors == 1:
            return h.relu() if self.relu else h
        if not self.training and (generator := winner_generator()) is not None:
            return SF.drawn_winners(h, self.competitors, self._axis, self.pooled, generator)
        if not self.training:
            return SF.winners(h, self.competitors, dim=self._axis, pooled=self.pooled)
        temperature, weight, report = self._scalars
        y, kl = SF.compete_and_penalise(
            h,
            self.competitors,
            temperature,
            dim=self._axis,
            pooled=self.pooled,
            generator=current_generator(),
            kl_weight=weight,
            rows=max(math.prod(h.shape[: self._axis]), 1),
        )
        if not _compat.in_func_transform():
            report.copy_(kl.detach())
        return y

    def extra_repr(self) -> str:
        activation = "relu=True" if self.relu else f"competitors={self.competitors}"
        return f"{activation}, bias={self.bias is not None}, gates={self._gates}"


def set_gates(model: nn.Module, on: bool = True) -> None:
    """Switches the gates of every SB-LWTA layer in `model` on or off.

    A `state_dict` remembers the switch. Under DDP, wrap the model afterwards.

    Args:
        model: Any module.
        on: False trains the weights alone.

    Examples:
        >>> net = fastsb.models.LeNet300(gates=False)
        >>> fastsb.nn.set_gates(net)
    """
    _checks.module("model", model)
    if not (layers := [module for module in model.modules() if isinstance(module, GatedLayer)]):
        raise ValueError(
            f"model must hold an LWTALinear or LWTAConv2d, got {type(model).__name__} with none"
        )
    for layer in layers:
        layer.gates = on
