"""An SB-LWTA convolution whose weights have been drawn, and the max pooling that follows it."""

import torch.nn.functional as F
from torch import Tensor

from fastsb.kernels import arguments
from fastsb.kernels.reference._competition import compete, winners


def convolution(args: arguments.Convolution) -> tuple[Tensor, Tensor]:
    """Return the pooled winners of the filters at each pixel, and their KL for each image.

    The noise follows the memory of the feature maps, which have the layout of x.
    """
    options = args.options
    _, stride, padding, dilation = zip(*options.filter, strict=True)
    h = F.conv2d(args.x, args.weight, args.bias, stride, padding, dilation)
    kl = h.new_zeros(())
    if options.competitors > 1:
        ordered = h.movedim(1, -1) if options.channels_last else h
        pixels = 1 if options.channels_last else h.shape[2] * h.shape[3]
        blocks = ordered.reshape(-1, options.competitors, pixels)
        if options.hard:
            blocks = winners(arguments.Winners(blocks))
        else:
            scalars = args.temperature, args.kl_weight, args.seed
            blocks, kl = compete(arguments.Compete(blocks, *scalars, scaled=True, rows=len(h)))
        h = blocks.view_as(ordered).movedim(-1, 1) if options.channels_last else blocks.view_as(h)
    size, stride, padding, _ = zip(*options.pool, strict=True)
    return F.max_pool2d(h.relu() if options.relu else h, size, stride, padding), kl
