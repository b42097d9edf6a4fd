"""The four networks of Panousis, Chatzis and Theodoridis (2019), for SB-LWTA and its baselines."""

import torch
from torch import Tensor, nn

from fastsb import _checks
from fastsb._graph import is_symbol
from fastsb._types import Option, Options
from fastsb.functional import response_norm
from fastsb.models.baselines import SCALES, ScaledLayer
from fastsb.nn import (
    LayerChain,
    LWTAConv2d,
    LWTALinear,
    is_builtin,
)

_VGG_STAGES = ((64, 64), (128, 128), (256,) * 3, (512,) * 3, (512,) * 3)


class _LayerFactory:
    """Makes a network's layers from its options. Widths are rounded up to whole blocks."""

    def __init__(self, method: str, competitors: int, options: Options) -> None:
        self._method, self._size, self._hidden = method, 1, options
        unknown = options.keys() - {"norm", "device", "dtype"}
        if _checks.choice("method", method, ("sb_lwta", *SCALES)) == "sb_lwta":
            self._size = _checks.integer("competitors", competitors)
            self._hidden = {"competitors": self._size, "relu": self._size == 1, **options}
        elif unknown := unknown | ({"competitors"} if competitors != 2 else set()):
            raise TypeError(
                f"{method} takes the options norm, device and dtype, got "
                f"{', '.join(sorted(unknown))}; the others are SB-LWTA's"
            )
        self._dense = {k: v for k, v in self._hidden.items() if k not in ("pooled", "norm")}

    def width(self, units: int) -> int:
        return -(-units // self._size) * self._size

    def conv(self, inputs: int, outputs: int, kernel: int, **layer_options: Option) -> nn.Module:
        if self._method == "sb_lwta":
            options = {k: v for k, v in self._hidden.items() if k != "unit_gates"}
            return LWTAConv2d(inputs, self.width(outputs), kernel, **(layer_options | options))
        shape = outputs, _checks.integer("in_channels", inputs), kernel, kernel
        return ScaledLayer(self._method, shape, relu=True, **(layer_options | self._hidden))

    def dense(self, inputs: int, outputs: int, last: bool) -> nn.Module:
        if self._method == "sb_lwta":
            layer_options: Options = {"competitors": 1, "relu": False} if last else {}
            return LWTALinear(inputs, outputs, **(self._dense | layer_options))
        shape = outputs, _checks.integer("in_features", inputs)
        return ScaledLayer(self._method, shape, relu=not last, **self._dense)

    def classifier(self, inputs: int, hidden: tuple[int, ...], classes: int) -> list[nn.Module]:
        layers: list[nn.Module] = [nn.Flatten()]
        for width in map(self.width, hidden):
            layers.append(self.dense(inputs, width, last=False))
            inputs = width
        return [*layers, self.dense(inputs, _checks.integer("out_features", classes), last=True)]


class SequentialNetwork(LayerChain):
    """Runs `layers` in turn on rows of shape `row_shape`."""

    _traced_through = True

    def __init__(self, row_shape: tuple[int, ...], layers: list[nn.Module]) -> None:
        super().__init__()
        self.row_shape, self.layers = tuple(row_shape), nn.Sequential(*layers)

    def reset_parameters(self) -> None:
        for layer in self.layers:
            getattr(layer, "reset_parameters", lambda: None)()

    def _as_layers(self) -> list[nn.Module]:
        return list(self.layers)

    def _checked(self, x: Tensor) -> Tensor:
        _checks.floating("x", x)
        if x.dim() > 1 and isinstance(next(iter(self.layers), None), nn.Flatten):
            if x.shape[1:].numel() == torch.Size(self.row_shape).numel():
                return x
        elif x.dim() and x.shape[1:] == self.row_shape:
            # torch convolves and pools channels-last images several times faster.
            images = x.dim() == 4 and not torch.compiler.is_exporting()
            return x.to(memory_format=torch.channels_last) if images else x
        raise ValueError(
            f"x must have shape (rows, {', '.join(map(str, self.row_shape))}), got "
            f"{tuple(x.shape)}; a single row or channel needs its own axis"
        )

    def _has_hooks(self) -> bool:
        """Return True if a shortcut through the layers could skip a hook or a replaced method."""
        # A layer of the user's own class is always called, so it rules out no shortcut.
        packages = "torch.nn.modules.", "fastsb."
        skippable = [m for m in self.layers if type(m).__module__.startswith(packages)]
        return not all(map(is_builtin, (self.layers, *skippable)))

    def _run(self, x: Tensor) -> Tensor:
        """Run the layers. Unless that would skip a hook, a convolution's kernel also does the
        pooling after it, and a response norm takes its faster form."""
        if is_symbol(x) or len(self.row_shape) != 3 or self._has_hooks():
            return self.layers(x)
        pending = [*self.layers]
        while pending:
            layer, following = pending.pop(0), next(iter(pending), None)
            pools = type(layer) is LWTAConv2d and type(following) is nn.MaxPool2d
            if pools and (pooled := layer._on_kernel(x, following)) is not None:
                x, pending = pooled, pending[1:]
            elif type(layer) is nn.LocalResponseNorm and x.dim() == 4:
                x = response_norm(x, torch.arange(x.shape[1], device=x.device), layer)
            else:
                x = layer(x)
        return x

    def forward(self, x: Tensor, num_samples: int | None = None) -> Tensor:
        x = self._checked(x)
        if num_samples is None:
            return self._run(x)
        count = _checks.integer("num_samples", num_samples)
        return torch.stack([self._run(x) for _ in range(count)])


class LeNet300(SequentialNetwork):
    """LeNet-300-100: SB-LWTA layers of 300 and 100 units, with 266,200 weights.

    Args:
        in_features: The values in a row or an image, which is flattened.
        out_features: The classes.
        competitors: Units in a block; 1 gives SB-ReLU. Widths are rounded up to whole blocks.
        method: "vibnet", "bc_gnj" or "bc_ghs" gives that compression baseline, with ReLUs.
        **options: For every layer; see `fastsb.nn.LWTALinear`.

    Examples:
        >>> fastsb.models.LeNet300()(torch.randn(8, 1, 28, 28)).shape
        torch.Size([8, 10])
    """

    _stored_attributes = "row_shape"

    def __init__(
        self,
        in_features: int = 784,
        out_features: int = 10,
        *,
        competitors: int = 2,
        method: str = "sb_lwta",
        **options: Option,
    ) -> None:
        factory = _LayerFactory(method, competitors, options)
        super().__init__((in_features,), factory.classifier(in_features, (300, 100), out_features))


class LeNet5(SequentialNetwork):
    """LeNet-5-Caffe: 20 and 50 filters of 5 x 5, each pooled, and 500 units; 430,500 weights.

    Args:
        in_channels: Of the images, which are 28 x 28.
        out_features, competitors, method: As in `LeNet300`.
        **options: For every layer, and `pooled` and `norm` for the convolutions.

    Examples:
        >>> fastsb.models.LeNet5(method="vibnet")(torch.randn(8, 1, 28, 28)).shape
        torch.Size([8, 10])
    """

    _stored_attributes = "row_shape"

    def __init__(
        self,
        in_channels: int = 1,
        out_features: int = 10,
        *,
        competitors: int = 2,
        method: str = "sb_lwta",
        **options: Option,
    ) -> None:
        factory = _LayerFactory(method, competitors, options)
        layers = [factory.conv(in_channels, 20, 5), nn.MaxPool2d(2)]
        layers += [factory.conv(factory.width(20), 50, 5), nn.MaxPool2d(2)]
        layers += factory.classifier(16 * factory.width(50), (500,), out_features)
        super().__init__((in_channels, 28, 28), layers)


class CifarNet(SequentialNetwork):
    """The CIFAR ConvNet, for 32 x 32 images, with the arguments of `LeNet5`.

    Twice 64 filters of 5 x 5, with 3 x 3 max pooling at stride 2 and local response normalisation,
    then 384 and 192 units: 1,755,712 weights.

    Examples:
        >>> fastsb.models.CifarNet()(torch.randn(2, 3, 32, 32)).shape
        torch.Size([2, 10])
    """

    _stored_attributes = "row_shape"

    def __init__(
        self,
        in_channels: int = 3,
        out_features: int = 10,
        *,
        competitors: int = 2,
        method: str = "sb_lwta",
        **options: Option,
    ) -> None:
        factory = _LayerFactory(method, competitors, options)
        layers: list[nn.Module] = []
        for inputs in (in_channels, factory.width(64)):
            layers += [factory.conv(inputs, 64, 5, padding=2), nn.MaxPool2d(3, 2, 1)]
            layers.append(nn.LocalResponseNorm(9, alpha=1e-3))
        layers += factory.classifier(64 * factory.width(64), (384, 192), out_features)
        super().__init__((in_channels, 32, 32), layers)


class VGG(SequentialNetwork):
    """The VGG-like network, for 32 x 32 images. Train it with `fastsb.training.fit_in_two_stages`.

    13 batch-normalised 3 x 3 convolutions in five pooled stages, and 512 units: 14,977,728 weights.

    Args:
        width: The first stage's filters. All other layers scale with it.
        in_channels, out_features, competitors, method, options: As in `LeNet5`.

    Examples:
        >>> fastsb.models.VGG(width=8)(torch.randn(2, 3, 32, 32)).shape
        torch.Size([2, 10])
    """

    _stored_attributes = "row_shape"

    def __init__(
        self,
        in_channels: int = 3,
        out_features: int = 10,
        *,
        competitors: int = 2,
        method: str = "sb_lwta",
        width: int = 64,
        **options: Option,
    ) -> None:
        factory = _LayerFactory(method, competitors, options)
        width, inputs = _checks.integer("width", width), in_channels
        layers: list[nn.Module] = []
        for stage in _VGG_STAGES:
            for outputs in stage:
                layers.append(factory.conv(inputs, outputs * width // 64, 3, padding=1, norm=True))
                inputs = factory.width(outputs * width // 64)
            layers.append(nn.MaxPool2d(2))
        layers += factory.classifier(inputs, (8 * width,), out_features)
        super().__init__((in_channels, 32, 32), layers)
