"""One route from checked tensors to a backend, under autograd and under torch.compile."""

from collections.abc import Callable, Sequence
from types import ModuleType

import torch
from torch import Tensor

from fastsb import _compat
from fastsb._types import AutogradContext, KernelArguments, Pytree
from fastsb.functional._common import match_fake_layout, reference_gradients, without_autocast
from fastsb.kernels import cpu, fused_kernels, kernels_for, reference

_TYPES = {Tensor: "Tensor", bool: "bool", int: "SymInt", float: "float", float | None: "float?"}


def schema(fields: KernelArguments) -> str:
    """Return a NamedTuple's fields as the arguments of a custom op."""
    return ", ".join(f"{_TYPES[t]} {name}" for name, t in fields.__annotations__.items())


def _times(grad: Tensor, gradients: tuple[Tensor, ...], *, on_host: bool) -> Sequence[Tensor]:
    if grad.dim():
        return [gradient * grad for gradient in gradients]
    return gradients if on_host and grad.item() == 1 else _compat.foreach_mul(gradients, grad)


class _Eager(torch.autograd.Function):
    """The autograd Function of a fused operation.

    It saves only the inputs, as a sampler's backward pass can regenerate its noise from the seed.
    """

    @staticmethod
    def forward(
        ctx: AutogradContext,
        call: tuple["Fused", ModuleType, KernelArguments],
        *inputs: Tensor,
    ) -> Pytree:
        ctx.op, ctx.kernels, args = call
        result = getattr(ctx.kernels, ctx.op.name)(args)
        ctx.op.save(ctx, args, result)
        return result

    @staticmethod
    def backward(ctx: AutogradContext, *grads: Tensor) -> tuple[Tensor | None, ...]:
        op, saved = ctx.op, ctx.saved_tensors
        inputs, kept, grads = saved[: op.tensors], saved[op.tensors :], grads[: op.outputs]
        input_grads: Sequence[Tensor | None] = ()
        if grads[0] is None:
            pass
        elif torch.is_grad_enabled():
            definition, needs = getattr(reference, op.name), ctx.needs_input_grad[1:]
            input_grads = reference_gradients(
                lambda tensors: definition(op.arguments(*tensors, *ctx.options)),
                inputs,
                needs,
                grads,
            )
        elif op.is_loss:
            input_grads = _times(grads[0], kept, on_host=ctx.kernels is cpu)
        else:
            backward = getattr(ctx.kernels, f"{op.name}_backward")
            input_grads = backward(op.arguments(*inputs, *ctx.options), *grads, *kept)
        return None, *input_grads, *[None] * (op.tensors - len(input_grads))


class Fused:
    """An operation that every backend defines, called with its named tuple of `arguments`.

    A backend has name(args), which returns a tensor or a tuple: first `outputs` differentiable
    results, then `kept` others. A fused backend also has name_backward(args, *grads, *kept), which
    returns the gradients of the first `gradients` arguments. A loss has no `fake` and no backward
    kernel: it returns those gradients after its value, from the same pass.

    Eager calls that need a gradient take an autograd Function, which costs a third of a custom op.
    Compiled calls take the custom ops fastsb::name and fastsb::name_backward, for which fake(args)
    returns empty results in the kernels' layout.
    """

    def __init__(
        self,
        name: str,
        arguments: KernelArguments,
        *,
        gradients: int,
        fake: Callable[[KernelArguments], KernelArguments] | None = None,
        outputs: int = 1,
        kept: int = 0,
    ) -> None:
        self.name, self.arguments, self.is_loss = name, arguments, fake is None
        self.tensors = [*arguments.__annotations__.values()].count(Tensor)
        self.gradients, self.outputs = gradients, outputs
        self.kept = gradients if self.is_loss else kept
        # A class of its own gives the operation its name in grad_fn and in profiles.
        self._apply = _compat.direct_apply(type(name.title().replace("_", ""), (_Eager,), {}))
        self._op = self._register(fake or self._fake_loss)

    def __call__(self, args: KernelArguments) -> Pytree:
        inputs = args[: self.tensors]
        kernels = kernels_for(*inputs, operation=self.name)
        if kernels is reference:
            with without_autocast(args[0]):
                return getattr(reference, self.name)(args)
        if torch.compiler.is_compiling():
            return self._op(*args)
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
            return self._apply((self, kernels, args), *inputs)
        return getattr(kernels, self.name)(args)

    def save(self, ctx: AutogradContext, inputs: tuple[Pytree, ...], output: Pytree) -> None:
        kept, ctx.options = output[self.outputs :] if self.kept else (), inputs[self.tensors :]
        ctx.save_for_backward(*inputs[: self.tensors], *kept)
        if kept:
            ctx.mark_non_differentiable(*kept)
            ctx.set_materialize_grads(self.outputs > 1)

    def _fake_loss(self, args: KernelArguments) -> tuple[Tensor, ...]:
        value = args[0].new_empty(args[0].shape if getattr(args, "weight", 1) is None else ())
        return value, *(t.new_empty(t.shape) for t in args[: self.gradients])

    def _register(
        self, fake: Callable[[KernelArguments], KernelArguments]
    ) -> torch.library.CustomOpDef:
        count, results = len(self.arguments._fields), self.outputs + self.kept

        def define(
            name: str, signature: str, body: Callable[..., Pytree], fake: Callable[..., Pytree]
        ) -> torch.library.CustomOpDef:
            def packed(function: Callable[..., Pytree]) -> Callable[..., Pytree]:
                return lambda *flat: function(self.arguments(*flat[:count]), *flat[count:])

            signature = f"({schema(self.arguments)}{signature}"
            op = torch.library.custom_op(name, packed(body), mutates_args=(), schema=signature)
            op.register_fake(packed(fake))
            return op

        def forward(args: KernelArguments) -> Pytree:
            return getattr(fused_kernels(args[0]), self.name)(args)

        def backward(args: KernelArguments, *rest: Tensor) -> list[Tensor]:
            input_grads = getattr(fused_kernels(args[0]), f"{self.name}_backward")(args, *rest)
            return [match_fake_layout(g, t, rest) for g, t in zip(input_grads, args, strict=False)]

        def fake_backward(args: KernelArguments, *_: Tensor) -> list[Tensor]:
            return [torch.empty_like(t) for t in args[: self.gradients]]

        def differentiate(ctx: AutogradContext, *grads: Tensor) -> tuple[Tensor | None, ...]:
            inputs, kept = ctx.saved_tensors[: self.tensors], ctx.saved_tensors[self.tensors :]
            if grads[0] is None or self.is_loss:
                input_grads = [gradient * grads[0] for gradient in kept if grads[0] is not None]
            else:
                input_grads = backward_op(*inputs, *ctx.options, *grads[: self.outputs], *kept)
            return *input_grads, *[None] * (count - len(input_grads))

        name = f"fastsb::{self.name}"
        op = define(name, f") -> ({', '.join(['Tensor'] * results)})", forward, fake)
        op.register_autograd(differentiate, setup_context=self.save)
        if not self.is_loss:
            rest = "".join(f", Tensor rest{i}" for i in range(results))
            backward_op = define(
                f"{name}_backward", f"{rest}) -> Tensor[]", backward, fake_backward
            )
        return op
