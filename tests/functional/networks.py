"""Networks for the kernel's tests: an ensemble of the estimators' kind, and random graphs."""

import random

import torch

import fastsb.functional as SF
from fastsb.kernels import network as ops
from fastsb.kernels.arguments import Embedding, Layers, StackOptions, SticksObjective
from tests.helpers import fresh_stats

LAYERS = 4
SATURATED, UNSATURATED = (4.0, -1.0), (1.5, 0.5)  # These are ln a and ln b of an open stick.
# The kinks of the piecewise linear functions lie where the values are, so that each side is used.
CONSTANTS = {
    "affine": (0.7, -0.2),
    "leaky_relu": (0.5,),
    "clamp": (-0.6, 0.9),
    "elu": (1.3, 0.8),
    "softplus": (1.5, 20.0),
    "clip": (-0.6, 0.9),
    "threshold": (0.3, -0.4),
    "hardshrink": (0.4,),
}
OF_POSITIVE_NUMBERS = "log", "sqrt", "reciprocal"
# Random graphs leave out the later functions, most of which have jumps or poles, or overflow.
TAME_FUNCTIONS = ops.FUNCTIONS[: ops.FUNCTIONS.index("clip")]


def embedding(dense, channels, grids, noisy):
    """Embed a number that is read on `grids` of 7 and 3 bins, and a category of 4 levels."""
    bins = torch.tensor([[7, 3], [4, 4]])[:, :grids]
    rates = torch.tensor([[0.3], [0.1]]).expand_as(bins) * noisy
    spec = Embedding(
        dense=dense,
        channels=channels,
        whitener=torch.randn(dense, dense) / 3 if noisy else None,
        jitter=0.2 * noisy,
        columns=torch.tensor([dense, dense + 1]),
        first=(bins + 1).flatten().cumsum(0).view(bins.shape) - bins - 1,
        last=bins - 1,
        stretch=bins / torch.tensor([[8], [4]]),
        strength=torch.full(bins.shape, 0.5),
        dropout=rates,
        divisor=1 - rates,
    )
    return spec, int((bins + 1).sum())


def replace_tensors(description, replace):
    if isinstance(description, torch.Tensor):
        return replace(description)
    if not isinstance(description, tuple | list):
        return description
    parts = [replace_tensors(part, replace) for part in description]
    return (
        type(description)(*parts) if hasattr(description, "_fields") else type(description)(parts)
    )


class Case:
    """A network with its objective and a batch. Subclasses add the operations."""

    def __init__(self, *, rows, inputs, members, samples, separate_calls):
        self.members, self.samples, self.separate_calls = members, samples, separate_calls
        self.x, self.weights, self.factors = torch.randn(rows, inputs), None, []
        self.parameters, self.statistics, self.operations = [], [], []

    def learn(self, tensor):
        self.parameters.append(tensor)
        return tensor

    def add(self, op):
        self.operations.append(op)
        return len(self.operations)

    def width(self, value=-1):
        return ops.value_widths(self.operations, self.x.shape[1], self.members)[value]

    def gain_and_shift(self, *shape):
        return self.learn(0.7 + 0.1 * torch.randn(shape)), self.learn(0.3 * torch.randn(shape))

    def stats(self, *shape, counts=None, observed=False):
        mean, var, count = fresh_stats(*shape)
        count = count if counts is None else torch.zeros(counts, dtype=torch.int64)
        if observed:  # The first unit of each layer is left unobserved.
            mean, var = mean + 0.2, var + 0.5
            count[..., 1:] = 1
        self.statistics += mean, var, count
        return mean, var, count

    def linear(self, source, inputs, outputs):
        weight = torch.randn(self.members, outputs, inputs) / inputs**0.5
        bias = 0.3 * torch.randn(self.members, outputs)
        return ops.Linear(source, self.learn(weight), self.learn(bias))

    def batch_norm(self, source, width, *, fixed=False, momentum=0.1):
        stats = self.stats(self.members, width, counts=self.members, observed=fixed)
        affine = self.gain_and_shift(self.members, width)
        return ops.BatchNorm(source, *affine, stats, 1e-3, momentum, fixed)

    def sticks(self, layers, open_sticks=2, open_stick=SATURATED, objective=(), cap=1.0):
        is_open = torch.arange(layers) < open_sticks
        log_a = self.learn(torch.where(is_open, open_stick[0], 0.0))
        log_b = self.learn(torch.where(is_open, open_stick[1], 1.0))
        return ops.StickMasks(log_a, log_b, 0.1, (1.1, 2.0), SticksObjective(*objective), cap)

    def stack(self, source, options, make_masks, *, mask_input=False):
        width, members = self.width(source), range(self.members)

        def layers():
            weight = self.learn(torch.randn(LAYERS, width, width) / width**0.5)
            bias = self.learn(0.3 * torch.randn(LAYERS, width))
            return Layers(
                weight, bias, *(self.gain_and_shift(LAYERS, width) if options.norm else ())
            )

        stats = [
            self.stats(LAYERS, width, observed=options.fixed_stats) if options.norm else None
            for _ in members
        ]
        masks = make_masks(LAYERS + mask_input)
        return ops.Stack(source, [layers() for _ in members], stats, options, masks, mask_input)

    def add_head(self, likelihood, outputs, *, scale_per_output=False):
        targets = 1 if likelihood == "residual_scale" else outputs
        outputs, rows = targets * (1 + (likelihood == "heteroscedastic")), len(self.x)
        self.add(self.linear(len(self.operations), self.width(), outputs))
        log_scale = torch.randn((outputs,) if scale_per_output else ()) / 4
        log_scale = self.learn(log_scale) if likelihood == "gaussian" else None
        self.objective = ops.Objective(likelihood, self.samples, log_scale)
        self.y = (
            torch.rand(rows, targets) if likelihood == "bernoulli" else torch.randn(rows, targets)
        )
        self.y = torch.randint(outputs, (rows,)) if likelihood == "categorical" else self.y

    def bind(self, tensors):
        """Return the network, objective, batch and fresh statistics, with these parameters."""
        given = dict(zip(self.parameters, tensors, strict=True))

        def replace(tensor):
            dtype = tensors[0].dtype if tensor.is_floating_point() else tensor.dtype
            return given.setdefault(tensor, tensor.to(dtype, copy=True))

        network = ops.Network(self.x.shape[1], self.operations, self.separate_calls, self.members)
        seeds = 2**61 + 5 + 1000 * torch.arange(ops.count_seeds(network, self.samples))
        batch = ops.Batch(self.x, self.y, self.weights, seeds, 0.01, self.factors)
        return replace_tensors([network, self.objective, batch, self.statistics], replace)

    def loss(self, *tensors):
        """Return the loss, its KL term, and the running statistics."""
        network, objective, batch, statistics = self.bind(tensors)
        return *SF.NetworkLoss(network, objective)(batch), *statistics

    def random_masks(self):
        """Return four samples of masks for each operation that draws some."""
        rates, masks = torch.tensor([0.97, 0.9, 0.3, 0.0, 0.1]), []
        for value, op in enumerate(self.operations, 1):
            if ops.masks_of([op]):
                shape = self.members, 4, ops.count_mask_layers(op), self.width(value)
                masks.append((torch.rand(shape) < rates[: shape[2], None]).float())
                masks[-1][:, 0] *= 0.8
        return masks

    @torch.no_grad()
    def predict(self, masks, dtype, rows=slice(None)):
        network, _, batch, _ = self.bind([tensor.to(dtype) for tensor in self.parameters])
        return SF.network_outputs(network, batch.x[rows], [given.to(dtype) for given in masks])


class Ensemble(Case):
    """An input layer, a stack and a head for each member."""

    def __init__(
        self,
        *,
        likelihood="gaussian",
        members=1,
        samples=3,
        rows=37,
        width=21,
        dense=5,
        outputs=2,
        norm=True,
        mask_input=False,
        embedded=None,
        weighted=False,
        open_sticks=2,
        sticks_objective=(),
        open_stick=SATURATED,
        fixed=False,
    ):
        super().__init__(
            rows=rows, inputs=dense, members=members, samples=samples, separate_calls=False
        )
        if embedded:
            spec, knots = embedding(dense, *embedded)
            self.x = torch.cat([self.x, torch.rand(rows, 1) * 8, torch.randint(5, (rows, 1))], 1)
            table, log_gain = (
                torch.randn(knots, members * embedded[0]),
                torch.randn(members * (dense + 2)),
            )
            weight = torch.randn(members, dense + 2 * embedded[0], width) / 3
            bias = 0.3 * torch.randn(members * width)
            self.add(ops.Embed(spec, *map(self.learn, (table, log_gain / 3, weight, bias))))
        else:
            self.add(self.linear(0, dense, width))
        value = self.add(ops.Activate(1, "leaky_relu", 0.5))
        if mask_input and norm:
            value = self.add(self.batch_norm(value, width, fixed=fixed))

        def sticks(layers):
            self.stick_numbers = slice(len(self.parameters), len(self.parameters) + 2)
            return self.sticks(layers, open_sticks, open_stick, sticks_objective)

        options = StackOptions(norm, norm and fixed, 1e-4, 0.5)
        self.add(self.stack(value, options, sticks, mask_input=mask_input))
        self.add_head(likelihood, outputs)
        if weighted:
            self.weights = (torch.rand(rows, members) + 0.5) * (torch.rand(rows, members) < 0.7)


class Graph(Case):
    """The named operations in a chain, with sizes and options that `seed` chooses."""

    PLAIN = "linear", "activate", "prelu", "scale", "batch_norm", "layer_norm", "branch"
    RANDOM = "dropout", "sticks", "blocks", "ones", "bernoulli", "concrete", "ibp"

    def __init__(self, seed, kinds, *, rows=None, width=None, fixed=False, function=None):
        torch.manual_seed(seed)
        self.choice, self.fixed, self.function = random.Random(seed).choice, fixed, function
        choice = self.choice
        super().__init__(
            rows=rows or choice([16, 37, 70]),
            inputs=choice([3, 19]),
            members=1,
            samples=choice([1, 2, 4]),
            separate_calls=choice([False, True]),
        )
        self.sizes = [width] if width else [6, 20, 34]
        self.add(self.linear(0, self.width(), choice(self.sizes)))
        for kind in kinds:
            (self.add_random if kind in self.RANDOM else self.add_plain)(kind)
        self.add_head(
            choice(ops.LIKELIHOODS), choice([2, 3]), scale_per_output=choice([False, True])
        )

    def activation(self, source):
        function = self.function or self.choice(TAME_FUNCTIONS)
        return ops.Activate(source, function, *CONSTANTS.get(function, ()))

    def may_track(self):
        """The kernel has no batch norm for samples that one call has already parted."""
        return self.separate_calls or not any(ops.varying_values(self.operations))

    def add_plain(self, kind):
        choice, last, width = self.choice, len(self.operations), self.width()
        if kind == "linear":
            self.add(self.linear(last, width, choice(self.sizes)))
        elif kind == "log_softmax":
            self.add(ops.Add(self.add(ops.LogSoftmax(last)), last))
        elif kind == "transposed":
            layer = self.linear(last, width, choice(self.sizes))._replace(transposed=True)
            self.add(ops.Join((self.add(layer), last)))
        elif kind == "activate":
            if self.function in OF_POSITIVE_NUMBERS:
                last = self.add(ops.Activate(last, "softplus", 0.3, 20.0))
            self.add(self.activation(last))
        elif kind == "prelu":
            self.add(ops.PReLU(last, self.learn(torch.rand(choice([1, width])))))
        elif kind == "scale":
            self.add(ops.Scale(last, *self.gain_and_shift(width)))
        elif kind == "batch_norm":
            fixed = self.fixed or not self.may_track() or choice([False, False, True])
            self.add(self.batch_norm(last, width, fixed=fixed, momentum=choice([0.3, None])))
        elif kind == "layer_norm":
            affine = choice([self.gain_and_shift, lambda _: (None, None)])(width)
            self.add(ops.LayerNorm(last, *affine, 1e-3, choice([False, True]), choice([1, 2])))
        else:
            earlier = choice(range(last + 1))
            side = self.add(self.linear(earlier, self.width(earlier), width))
            product = self.add(ops.Multiply(self.add(ops.Activate(side, "tanh")), last))
            joined = self.add(ops.Join((side, self.add(ops.Add(last, product, -0.5)), 0)))
            self.add(ops.Units(joined, width - 2, 2 * width + 2))

    def add_random(self, kind):
        choice, last, width = self.choice, len(self.operations), self.width()

        def sticks(layers):
            stick, cap = choice([(SATURATED, 1.0), (UNSATURATED, 1.0), (SATURATED, 0.6)])
            masks = self.sticks(layers, choice([0, 2]), stick, choice([(), (0.5, 90.0, 1)]), cap)
            by_stick = (
                tuple(1.0 + k for k in range(layers)),
                tuple(2.0 / (1 + k) for k in range(layers)),
            )
            # These do not use `choice`, whose stream decides the rest of the network.
            prior, floor = by_stick if last % 2 else masks.prior, 0.01 * (width % 3 == 0)
            return masks._replace(prior=prior, softplus_floor=floor)

        def rates(*shape, mean):
            return self.learn(mean + 0.3 * torch.randn(shape))

        if kind == "dropout":
            per_sample = self.separate_calls or choice([False, True])
            draws = self.samples if per_sample else 1
            self.factors.append((torch.rand(draws, len(self.x), width) < 0.8) / 0.8)
            self.add(ops.Dropout(last, 0.2, per_sample))
        elif kind == "blocks":
            fixed, blocks = self.fixed or not self.may_track(), []
            for _ in range(LAYERS):
                block = [self.linear(0, width, 9), self.activation(1)]
                blocks.append(
                    [*block, self.linear(2, 9, width), self.batch_norm(3, width, fixed=fixed)]
                )
            self.add(ops.Blocks(last, blocks, sticks(LAYERS), 1e-4, choice([False, True])))
        else:
            make_masks = {
                "sticks": sticks,
                "ones": lambda _: None,
                "bernoulli": lambda _: ops.BernoulliMasks(0.2),
                "concrete": lambda layers: ops.ConcreteMasks(rates(layers, mean=1), 0.1, 0.5),
                "ibp": lambda layers: ops.IBPMasks(
                    rates(layers, width, mean=1), rates(layers, width, mean=0), 0.1, 1.1
                ),
            }[kind]
            norm = choice([False, True, True])
            options = StackOptions(
                norm,
                norm and (self.fixed or choice([False, False, True])),
                1e-4,
                0.5,
                activation=choice([0, 0, 1, 2]),
                layer_norm=choice([False, False, True]),
            )
            self.add(self.stack(last, options, make_masks, mask_input=choice([False, True])))


class NormalisedSiblings(Graph):
    """A stack with layer norm whose samples differ in a few units, and so share their products."""

    def __init__(self, seed, **options):
        super().__init__(seed, ["sticks"], **options)

    def add_random(self, kind):
        self.samples, norm = 5, self.choice([False, True])
        activation = self.choice([0, 1, 2])
        options = StackOptions(norm, False, 1e-4, 0.5, activation=activation, layer_norm=True)
        last, open_stick = len(self.operations), (3.0, -0.5)
        self.add(self.stack(last, options, lambda layers: self.sticks(layers, 3, open_stick)))


class FaintBlocks(Graph):
    """Blocks that end in a linear layer, and that mostly keep under half of their units."""

    ENDINGS = "linear", "activation", "residual", "read twice"

    def __init__(self, seed, ending, **options):
        self.ending = ending
        super().__init__(seed, ["blocks"], **options)

    def add_random(self, kind):
        self.samples, last, width, blocks = 5, len(self.operations), self.width(), []
        for _ in range(LAYERS):
            block = [self.linear(0, width, 140), self.activation(1), self.linear(2, 140, width)]
            if self.ending != "linear":
                block.append(self.activation(3))
            if self.ending in ("residual", "read twice"):
                block.append(ops.Add(0 if self.ending == "residual" else 3, 4))
            blocks.append(block)
        sticks = self.sticks(LAYERS, 1, (0.0, 1.0))
        self.add(ops.Blocks(last, blocks, sticks, 1e-4, self.ending == "residual"))
