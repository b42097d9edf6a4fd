"""Launchers of an SB-LWTA convolution with its competition and its pooling."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastsb.kernels import arguments
from fastsb.kernels._layout import in_memory_order, new_states
from fastsb.kernels.cpu._extension import native
from fastsb.kernels.cpu._lwta import checked_temperature
from fastsb.kernels.cpu._memory import address, dense, empty, scratch
from fastsb.kernels.cpu._threads import get_num_threads


def checked_shape(
    x: Sequence[int], weight: Sequence[int], options: arguments.ConvOptions, out_channels_last: bool
) -> object:
    """Return the kernel's description of a convolution, given the shapes of x and the weight."""
    fits = len(x) == 4 and (*weight[1:],) == (x[1], *(sweep.size for sweep in options.filter))
    has_whole_blocks = 0 < options.competitors <= weight[0] and weight[0] % options.competitors == 0
    if not (fits and has_whole_blocks and options.fits(x)):
        raise ValueError(
            f"filters of shape {tuple(weight)} do not fit images of shape {tuple(x)} with {options}"
        )
    return native.ConvShape(x, weight[0], **options._asdict(), out_channels_last=out_channels_last)


class _Call:
    """The arguments that the forward and the backward kernel share, and the memory behind them."""

    def __init__(self, args: arguments.Convolution, out_channels_last: bool) -> None:
        options, filters, self.threads = args.options, len(args.weight), get_num_threads()
        shape = checked_shape(args.x.shape, args.weight.shape, options, out_channels_last)
        self.out_shape = options.output_shape(args.x.shape, filters)
        self.tape_size, scratch_size = native.convolution_memory(shape, self.threads)
        self.scratch = scratch(scratch_size)
        x = in_memory_order(args.x, options.channels_last)
        self._inputs = x, args.weight.contiguous(), dense(args.bias)
        addresses = [*map(address, self._inputs, (x.numel(), args.weight.numel(), filters))]
        temperature = checked_temperature(args.temperature.item())
        self.arguments = shape, addresses, int(args.seed), temperature


def convolution(args: arguments.Convolution, taped: bool) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the output, the winners' KL, and the tape if the backward pass is to be possible."""
    call = _Call(args, args.options.channels_last)
    out = new_states(empty, call.out_shape, args.options.channels_last)
    tape = empty(call.tape_size) if taped else None
    memory = out.data_ptr(), address(tape, call.tape_size), call.scratch.data_ptr()
    kl = native.convolution_forward(*call.arguments, *memory, call.threads)
    return out, empty().fill_(kl / len(out)), tape


def convolution_backward(
    args: arguments.Convolution, grad: Tensor, grad_kl: Tensor, tape: Tensor, needs: Sequence[bool]
) -> list[Tensor | None]:
    """Return the gradients of x, the weight and the bias. grad may have either layout."""
    call = _Call(args, out_channels_last := not grad.is_contiguous())
    grad = in_memory_order(grad, out_channels_last)
    grads = [
        new_states(empty, args.x.shape, args.options.channels_last) if needs[0] else None,
        empty(*args.weight.shape),
        empty(len(args.weight)) if needs[2] else None,
    ]
    native.convolution_backward(
        *call.arguments,
        address(grad, torch.Size(call.out_shape).numel()),
        (grad_kl.item() + args.kl_weight.item()) / len(grad),
        address(tape, call.tape_size),
        [0 if tensor is None else tensor.data_ptr() for tensor in grads],
        call.scratch.data_ptr(),
        call.threads,
    )
    return grads
