"""AdamW and SGD that update only the layers that a step reached, and their parameter groups."""

import copy
from collections.abc import Callable, Collection, Sequence
from types import ModuleType

import torch
from torch import Tensor, nn

from fastsb import _checks
from fastsb._types import Options
from fastsb.kernels import cpu, kernels_for, reference
from fastsb.kernels.arguments import ParamState, UpdateRule
from fastsb.nn import HasSlowWeights, ResidualLayers, find_variational

MASTER_SUFFIX = ".master"  # This suffix follows the parameter's name in a checkpoint.
_HALF_PRECISION = torch.float16, torch.bfloat16


def _backend(group: list[ParamState]) -> ModuleType:
    backends = {kernels_for(s.param) if s.param.is_contiguous() else reference for s in group}
    return backends.pop() if len(backends) == 1 else reference


def _treatments(root: nn.Module, decay_all: bool = False) -> dict[Tensor, tuple[float, float]]:
    """Return each learning parameter's multiples of the learning rate and of the weight decay."""
    special = {p: k for m in find_variational(root) for p, k in m.lr_multipliers().items()}
    slow = {
        p: k for m in find_variational(root, HasSlowWeights) for p, k in m._slow_weights().items()
    }
    treatments: dict[Tensor, tuple[float, float]] = {}
    for module in root.modules():
        packed = isinstance(module, ResidualLayers) and module.packed
        for p in module.parameters(recurse=False):
            if p.requires_grad and p not in treatments:
                decays = decay_all or (p.dim() - packed >= 2 and p not in special)
                share = slow.get(p, 1.0)
                treatments[p] = special.get(p, 1) * share, decays / share
    return treatments


def parameter_groups(*modules: nn.Module, lr: float, weight_decay: float = 0.05) -> list[Options]:
    """Parameter groups for any `torch.optim` optimiser, which treat the parameters as `fit` does.

    Only weight matrices and filters decay: not sticks, noise scales or a stack's biases and gains,
    which have two axes, nor SB-LWTA's weights, which have their prior. SB-LWTA's variances, gates
    and sticks learn ten times faster. The input layer of an `MLP` with over 100 features learns
    more slowly, in proportion.

    Args:
        modules: The model, and its likelihood if that has parameters.
        lr, weight_decay: Of the weights. Each group sets both, in place of the optimiser's own.

    Examples:
        >>> optimizer = torch.optim.AdamW(fastsb.parameter_groups(fastsb.models.MLP(8), lr=1e-2))
    """
    for module in modules:
        _checks.module("each of modules", module)
    lr, decay = _checks.positive("lr", lr), _checks.number("weight_decay", weight_decay, 0.0)
    groups: dict[tuple[float, float], list[Tensor]] = {}
    for param, treatment in _treatments(nn.ModuleList(modules)).items():
        groups.setdefault(treatment, []).append(param)
    return [
        {"params": params, "lr": lr * multiplier, "weight_decay": decay * decays}
        for (multiplier, decays), params in groups.items()
    ]


class LayerwiseOptimizer:
    """An optimiser that updates only the layers that a step has reached.

    A packed parameter has a step count for each layer; layers past the last one with a gradient
    keep their weights, moments and counts. Reading that depth from the gradients makes it the
    maximum over whatever was added into them: samples, accumulation steps or processes.

    Unless `decay_all` is set, weight decay applies only to matrices and filters.

    An update is often smaller than the gap between two half-precision numbers. So such a parameter
    has a master copy in float32, which takes the updates and is rounded into the parameter.
    """

    def __init__(
        self,
        root: nn.Module,
        kind: str,
        weight_decay: float,
        momentum: float,
        held: Collection[Tensor] = (),
        *,
        decay_all: bool = False,
    ) -> None:
        """Set up the optimiser. The `held` parameters are left alone, as frozen ones are."""
        adam, self._weight_decay = kind == "adamw", weight_decay
        self._rule = UpdateRule(adam, beta1=0.9 if adam else momentum, beta2=0.999 * adam, eps=1e-8)
        self._treatments = _treatments(root, decay_all)
        learning = self._treatments.keys() - held
        names = {p: name for name, p in root.named_parameters() if p in learning}
        self.parameters, self._states = list[Tensor](names), dict[str, ParamState]()
        self._masters: dict[Tensor, Tensor] = {
            p: p.detach().float() for p in names if p.dtype in _HALF_PRECISION
        }
        self._master_names = {
            name + MASTER_SUFFIX: self._masters[p]
            for p, name in names.items()
            if p in self._masters
        }
        self._groups: list[list[ParamState]] = []  # The states of a group share their depth.
        for module in root.modules():
            direct = [p for p in module.parameters(recurse=False) if p in names]
            packed = bool(direct) and isinstance(module, ResidualLayers) and module.packed
            # Per-unit gradients tell a stack's depth at a fraction of the cost of reading dW.
            sources = {p for p in direct if p.dim() == 2} or {*direct} if packed else set()
            states = {names.pop(p): self._new_state(p, packed, p in sources) for p in direct}
            self._states |= states
            self._groups += [[*states.values()]] if packed else [[s] for s in states.values()]
        self._build_updates()
        self._drop_gradients()

    def _build_updates(self) -> None:
        groups: dict[tuple[ModuleType, torch.device], list[list[ParamState]]] = {}
        for group in self._groups:
            groups.setdefault((_backend(group), group[0].param.device), []).append(group)
        self._updates = [
            kernels.Update(backend_groups, self._rule)
            for (kernels, _), backend_groups in groups.items()
        ]
        # A step on the device never has to wait for it.
        on_host = any(isinstance(update, reference.Update | cpu.Update) for update in self._updates)
        self.on_device = len(self._updates) == 1 and not on_host

    @property
    def can_stack(self) -> bool:
        return self.on_device and not self._masters

    @staticmethod
    def stacked(
        optimizers: Sequence["LayerwiseOptimizer"], stack: Callable[[Sequence[Tensor]], Tensor]
    ) -> "LayerwiseOptimizer":
        """Return one optimiser that takes the steps of all these, which go on sharing its state.

        Args:
            optimizers: Optimisers that `can_stack`, and that train networks of one architecture.
            stack: A function that moves some tensors into one along a new first axis, and returns
                that.
        """

        def joined(states: Sequence[ParamState]) -> ParamState:
            if states[0].param is states[-1].param:
                return states[0]
            return states[0]._replace(
                param=stack([state.param for state in states]),
                steps=stack([state.steps for state in states]).flatten(),
                moments=tuple(map(stack, zip(*(state.moments for state in states), strict=True))),
                members=len(states),
            )

        result = copy.copy(optimizers[0])
        counterparts = zip(*(member._groups for member in optimizers), strict=True)
        result._groups = [[*map(joined, zip(*groups, strict=True))] for groups in counterparts]
        result.parameters = [state.param for group in result._groups for state in group]
        for optimizer in (result, *optimizers):
            optimizer._build_updates()
        return result

    def _new_state(self, param: Tensor, packed: bool, shows_depth: bool) -> ParamState:
        lr_multiplier, decays = self._treatments[param]
        param = self._masters.get(param, param)
        moments = [param.new_zeros(param.shape) for _ in range(1 + self._rule.adam)]
        return ParamState(
            param,
            steps=param.new_zeros(len(param) if packed else 1, dtype=torch.int64),
            moments=tuple(moments),
            lr_multiplier=lr_multiplier,
            weight_decay=self._weight_decay * decays,
            shows_depth=shows_depth,
        )

    def _drop_gradients(self) -> None:
        for param in (*self.parameters, *self._masters.values()):
            param.grad = None

    @torch.no_grad()
    def step(self, lr: float | Tensor, loss: Tensor) -> None:
        """Apply the gradients unless `loss` is not finite, and then clear them."""
        for param, master in self._masters.items():
            # Other code, such as a return to earlier weights, may have changed the parameter.
            torch.where(master.to(param.dtype) == param, master, param, out=master)
            master.grad = None if param.grad is None else param.grad.float()
        for update in self._updates:
            update(lr, loss)
        for param, master in self._masters.items():
            param.copy_(master)
        self._drop_gradients()
        torch.autograd.graph.increment_version(self.parameters)

    @property
    def cpu_update(self) -> cpu.Update | None:
        """Return the CPU's kernel, if one call of it can make a whole step."""
        alone = not self._masters and len(self._updates) == 1
        return self._updates[0] if alone and isinstance(self._updates[0], cpu.Update) else None

    def bind(self, gradients: dict[Tensor, Tensor]) -> Callable[[float], None] | None:
        """Return step(lr) for gradients that stay in the same memory, or None if the CPU's kernel
        cannot take the step.
        """
        if self._masters or len(self._updates) != 1 or not isinstance(self._updates[0], cpu.Update):
            return None
        update = self._updates[0].bind(gradients)

        def step(lr: float) -> None:
            update(lr)
            torch.autograd.graph.increment_version(self.parameters)

        return step

    def tensors(self) -> dict[str, Tensor]:
        """Return the state's own tensors by name.

        Read them to save it, and copy into them to resume.
        """
        by_name = {name: (state.steps, *state.moments) for name, state in self._states.items()}
        state = {f"{name}.{i}": t for name, values in by_name.items() for i, t in enumerate(values)}
        return state | self._master_names
