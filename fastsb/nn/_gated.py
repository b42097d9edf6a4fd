"""What the SB-LWTA layers share: the posterior over weights and gates, and the competition."""

import math
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

import fastsb.functional as SF
from fastsb import _checks
from fastsb.functional._common import draw_seed
from fastsb.functional._competition import penalised
from fastsb.functional._gated import draw_gated
from fastsb.functional._gated_step import on_cpu_kernels
from fastsb.nn._draws import sampling
from fastsb.nn._sticks import Variational

START_LOG_STD, _START_LOGIT = -5.0, 3.0
# Logits and logarithms have several units to travel, and the weights about a tenth of one.
POSTERIOR_PACE = 10.0


class Gated(Variational):
    """`shape` is the weight's: K blocks of `competitors` rows. `axis` is that of the units."""

    bias: Tensor | None

    def __init__(
        self,
        shape: tuple[int, ...],
        axis: int,
        competitors: int,
        relu: bool,
        bias: bool,
        gates: bool,
        posterior: tuple[float, float, float, bool],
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
        alpha, temperature, threshold, weighted_kl = posterior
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
        """Gates start open, under sticks whose product falls to about 1 / e at the last block."""
        self.weight.normal_(0, self.weight[0].numel() ** -0.5)
        self.log_std.fill_(START_LOG_STD)
        self.gate_logits.fill_(_START_LOGIT)
        self.log_a.fill_(math.log(len(self.log_a)))
        self.log_b.zero_()
        if self.bias is not None:
            self.bias.zero_()

    def _place_scalars(self) -> None:
        """Tensors can change under a compiled or captured graph. They are not buffers, which DDP
        would overwrite between a forward and its backward pass, and .half() would round."""
        place: dict[str, Any] = {"device": self.weight.device, "dtype": torch.float32}
        self._scalars = [torch.full((), value, **place) for value in (*self._numbers, 0.0)]
        self._adds_winner_kl = self._numbers[1] > 0

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        if self._scalars[0].device != self.weight.device:
            self._place_scalars()
        return self

    @property
    def temperature(self) -> float:
        """Of the gates and the competition in training. Setting it does not recompile."""
        return self._numbers[0]

    @temperature.setter
    def temperature(self, value: float) -> None:
        self._numbers[0] = _checks.positive("temperature", value)
        self._scalars[0].fill_(self._numbers[0])

    @property
    def winner_kl_weight(self) -> float:
        """A backward pass through the layer adds the gradient of this times `winner_kl`."""
        return self._numbers[1]

    @winner_kl_weight.setter
    def winner_kl_weight(self, value: float) -> None:
        self._numbers[1] = _checks.number("winner_kl_weight", value, 0.0)
        self._scalars[1].fill_(self._numbers[1])
        self._adds_winner_kl = self._numbers[1] > 0

    @property
    def winner_kl(self) -> Tensor:
        """The winners' KL for each row of the last training batch, as a number to log."""
        return self._scalars[2].clone()

    @property
    def gates(self) -> bool:
        """While False, every weight is used, and the gates and sticks need no gradient."""
        return self._gates

    @gates.setter
    def gates(self, on: bool) -> None:
        self._gates = _checks.boolean("gates", on)
        for param in (self.gate_logits, self.log_a, self.log_b):
            param.requires_grad_(self._gates)

    def get_extra_state(self) -> Tensor:
        return torch.tensor(
            self._gates, device="cpu" if self.weight.is_meta else self.weight.device
        )

    def set_extra_state(self, state: Tensor) -> None:
        if bool(state) != self._gates:
            self.gates = bool(state)

    def paces(self) -> dict[Tensor, float]:
        quick = self.log_std, self.gate_logits, self.log_a, self.log_b
        return {self.weight: 1.0, **dict.fromkeys(quick, POSTERIOR_PACE)}

    def kl(self, weight: float) -> Tensor:
        if not self._gates:
            return weight * SF.gated_weights_kl(self.weight, self.log_std)
        log_probs, sticks = SF.kumaraswamy_sticks(self.log_a, self.log_b, self.alpha)
        posterior = self.weight, self.log_std, self.gate_logits
        return weight * (
            sticks + SF.gated_weights_kl(*posterior, log_probs, weighted=self.weighted_kl)
        )

    def posterior(self) -> tuple[Tensor, ...]:
        return self.weight, self.log_std, self.gate_logits, self.log_a, self.log_b

    def takes_kl_in_place(self) -> bool:
        """Whether `descend_kl` does all that a backward pass from `kl` would."""
        posterior = self.posterior()
        plain = all(p.is_leaf and p.requires_grad and not p._backward_hooks for p in posterior)
        return plain and self._gates and type(self).kl is Gated.kl and on_cpu_kernels(*posterior)

    def keep_probabilities(self) -> Tensor:
        """Each gate's probability, repeated for each output: (outputs, inputs) or (outputs,)."""
        logits = self.gate_logits
        probabilities = logits.sigmoid() if self._gates else torch.ones_like(logits)
        return probabilities.repeat_interleave(self.competitors, 0)

    def _expected(self, values: Tensor) -> Tensor:
        """`values`, whose first axis is the outputs, times the gates of a prediction."""
        if not self._gates:
            return values
        p = self.keep_probabilities()
        p = torch.where(p < self.threshold, 0, p)
        return values * p.reshape(*p.shape, *[1] * (values.dim() - p.dim()))

    def _seed(self) -> Tensor | None:
        """The key of this call's weights and gates; None asks for their expected values."""
        if self._scalars[0].device != self.weight.device:  # after load_state_dict(assign=True)
            self._place_scalars()
        if self.training:
            return draw_seed(self.weight, None)
        generator = sampling.generator
        return None if generator is None else draw_seed(self.weight, generator)

    def _gated(self, mean: Tensor, log_std: Tensor, seed: Tensor | None) -> Tensor:
        if seed is None:
            return self._expected(mean)
        logits = self.gate_logits if self._gates else None
        return draw_gated(mean, log_std, logits, self._scalars[0], not self.training, seed)

    def _activate(self, h: Tensor) -> Tensor:
        if self.competitors == 1:
            return h.relu() if self.relu else h
        if not self.training:
            return SF.winners(h, self.competitors, dim=self._axis, pooled=self.pooled)
        temperature, weight, report = self._scalars
        y, kl = SF.compete(h, self.competitors, temperature, dim=self._axis, pooled=self.pooled)
        rows = max(math.prod(h.shape[: self._axis]), 1)
        if not torch._C._are_functorch_transforms_active():
            report.copy_(kl.detach() / rows)
        return penalised(y, kl, weight / rows) if self._adds_winner_kl else y

    def extra_repr(self) -> str:
        activation = "relu=True" if self.relu else f"competitors={self.competitors}"
        return f"{activation}, bias={self.bias is not None}, gates={self._gates}"


def find_gated(model: nn.Module) -> list[Gated]:
    return [module for module in model.modules() if isinstance(module, Gated)]


def set_gates(model: nn.Module, on: bool = True) -> None:
    """Switches the gates of every SB-LWTA layer in `model` on or off."""
    _checks.module("model", model)
    if not (layers := find_gated(model)):
        raise ValueError(
            f"model must hold an LWTALinear or LWTAConv2d, got {type(model).__name__} with none"
        )
    for layer in layers:
        layer.gates = on
