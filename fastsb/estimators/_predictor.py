"""Fitted models as torch modules, from rows of numbers and codes to all that is predicted."""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self, TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn

from fastsb._metrics import LEVEL
from fastsb.estimators._bins import NEVER, BinnedRows
from fastsb.estimators._blanks import BlankModel
from fastsb.estimators._calibration import NoiseModel
from fastsb.estimators._encoding import Encoder
from fastsb.estimators._network import MEMBERS, FittedEnsemble
from fastsb.estimators._predictive import Parts, PredictiveDistribution
from fastsb.estimators._shapes import Shape, central_interval
from fastsb.estimators._target_model import TargetModel, constants
from fastsb.estimators._target_range import TargetRange
from fastsb.training import select_members

# Rows are padded to a multiple of this. torch rounds the remainder of an array differently, and a
# row's prediction must not depend on the other rows.
_CHUNK_ROWS = 16
# Whole chunks go through together until their rows have about this many inputs and outputs.
_CELLS_AT_ONCE, _MOST_CHUNKS = 1 << 17, 256
Kept = TypeVar("Kept")


class Route(NamedTuple):
    """How rows reach the networks, where that is not as in an ordinary prediction.

    Attributes:
        encode: A function that replaces the encoder.
        members: (rows, 2) the two members that predict each row.
    """

    encode: Callable[[Tensor], Tensor] | None = None
    members: Tensor | None = None


class _Encoded:
    """Encoded rows on their way to the ensembles, which share the clipping where they can."""

    def __init__(self, rows: Tensor, members: Tensor | None) -> None:
        self.rows, self._members, self._clipped = rows, members, dict[float, Tensor]()

    def outputs(self, ensemble: FittedEnsemble) -> Tensor:
        """Return (members, S, B, outputs)."""
        if (limit := ensemble.plan.hyperparameters.soft_clip) not in self._clipped:
            self._clipped[limit] = ensemble.plan.clipped(self.rows)
        outputs = ensemble.outputs(self._clipped[limit])
        return outputs if self._members is None else select_members(outputs, self._members)


PLAIN = Route()


def pool_members(draws: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
    """Return each member's prediction (members, B), from each ensemble's (members, S, B, 1)."""
    expected = torch.cat(
        [run_draws if run_draws.shape[1] == 1 else run_draws[:, :1] for run_draws in draws], 1
    ).double()
    return (expected[..., 0] * constants(*weights)[:, None]).sum(1)


def pool_variances(draws: Sequence[Tensor], weights: Sequence[float], mean: Tensor) -> Tensor:
    """Return the variance (B,) between the members, the ensembles and a member's structures."""
    expected = torch.stack([run_draws[:, 0, :, 0] for run_draws in draws]).double()
    means = expected.mean(1)
    variances = (expected - means[:, None]).square().sum(1) / (expected.shape[1] - 1)
    total = ((variances + (means - mean).square()) * means.new_tensor(weights)[:, None]).sum(0)
    for run_draws, weight in zip(draws, weights, strict=True):
        if run_draws.shape[1] > 1:
            total = total + weight * (run_draws[:, 1:] - run_draws[:, :1]).double().square().mean(
                (0, 1, 3)
            )
    return total


def pool_scales(draws: Tensor) -> Tensor:
    return draws[:, 0, :, 0].double().mean(0)


def pool_probabilities(draws: Tensor) -> Tensor:
    """Return the mean probabilities (B, classes) of the members' expected networks."""
    member_probabilities = draws[:, 0].transpose(1, 2).contiguous().softmax(1)
    # torch's own sum would take the members in an order that depends on the number of rows.
    return functools.reduce(torch.add, member_probabilities.unbind()).T.contiguous().double() / len(
        member_probabilities
    )


@dataclass(frozen=True)
class TemperatureScaling:
    """Each network's logits are multiplied by `inverse_temperature`. The share `label_smoothing` of
    its probability is then spread evenly, as n rows cannot show an error rate below about 1 / n."""

    inverse_temperature: float
    label_smoothing: float

    def __call__(self, logits: Tensor) -> Tensor:
        # With the classes first in memory, torch vectorises over the rows, however few classes.
        by_class = logits.movedim(-1, 0).contiguous().double() * self.inverse_temperature
        probabilities = by_class.softmax(0).mul_(1 - self.label_smoothing)
        return probabilities.add_(self.label_smoothing / logits.shape[-1]).movedim(0, -1)


def _entropy(probabilities: Tensor) -> Tensor:
    return -(probabilities * probabilities.log()).sum(-1)


def pool_classes(
    draws: Sequence[Tensor],
    weights: Sequence[float],
    scaling: TemperatureScaling,
    *,
    with_entropy: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Return the networks' mean probabilities (B, classes), and their mean entropy (B,) if asked.

    `draws` has each ensemble's logits (members, S, B, classes).
    """
    logits = torch.cat([run_draws.flatten(0, 1) for run_draws in draws])
    counts = [run_draws.shape[0] * run_draws.shape[1] for run_draws in draws]
    weights_and_counts = zip(weights, counts, strict=True)
    shares = [
        weight / sum(weights) / count for weight, count in weights_and_counts for _ in range(count)
    ]
    probabilities = scaling(logits)
    factors = constants(*shares)[:, None]
    means = (probabilities.movedim(-1, 0) * factors).sum(1).T
    return means, (_entropy(probabilities) * factors).sum(0) if with_entropy else None


class Predictor(nn.Module):
    """This is the base class of the regressor's and the classifier's predictors.

    Attributes:
        blanks: The model of blanks, which is None in files of formats 2 and 3.
        reference: The made-up rows that an explanation compares with. Older files have none.
        inflation: The correction from calibrating on further rows. It multiplies the standard
            deviations, or divides the logits.
        importances: The importances of the columns that the predictor reads.
    """

    reference: Tensor | None
    calibration: "NoiseModel | TemperatureScaling"

    def __init__(
        self, encoder: Encoder, ensembles: Sequence[FittedEnsemble], weights: Sequence[float]
    ) -> None:
        super().__init__()
        self.encoder, self.weights = encoder, [*weights]
        self.ensembles = cast(Sequence[FittedEnsemble], nn.ModuleList(ensembles))
        self.blanks: BlankModel | None = None
        self.register_buffer("reference", None)
        self.inflation, self.importances = 1.0, list[float]()
        self._derived: dict[str, object] = {}

    def kept(self, name: str, make: Callable[[], Kept]) -> Kept:
        """Return what is derived from this predictor once. No file or pickle holds it."""
        if name not in self._derived:
            self._derived[name] = make()
        return cast(Kept, self._derived[name])

    def shallow_copy(self) -> Self:
        """Return a copy that can be calibrated without changing this one."""
        other = copy.copy(self)
        other._derived = {}
        return other

    def _encoded(self, x: Tensor, route: Route) -> tuple[_Encoded, tuple[Tensor, Tensor] | None]:
        """Return the encoded rows, and if they have unusual blanks, the effect and the variance."""
        blanks, losses = self.blanks, None
        if blanks is not None and (torch.compiler.is_exporting() or blanks.are_in(x)):
            x, *both = blanks(x)
            losses = both[0], both[1]
        return _Encoded((route.encode or self.encoder.forward)(x), route.members), losses

    def point(self, x: Tensor, route: Route = PLAIN) -> tuple[Tensor]:
        """Return only the mean (B,), or the probabilities (B, classes)."""
        raise NotImplementedError

    def adopt_calibration(self, other: Self, x: np.ndarray) -> None:
        """Take over the calibration of `other`, which was calibrated on the rows `x`.

        This predictor has trained on those rows.
        """
        raise NotImplementedError

    def chunks(
        self, x: np.ndarray, compute: Callable[[Tensor], Sequence[Tensor]]
    ) -> Iterator[list[np.ndarray]]:
        """Yield the outputs for one chunk of the rows after another. Gradients must be off."""
        cells = _CHUNK_ROWS * (x.shape[1] + MEMBERS * self.ensembles[0].size.outputs)
        step = _CHUNK_ROWS * min(max(_CELLS_AT_ONCE // cells, 1), _MOST_CHUNKS)
        for start in range(0, max(len(x), 1), step):
            count = min(step, len(x) - start)
            chunk = np.empty((max(count + -count % _CHUNK_ROWS, _CHUNK_ROWS), x.shape[1]))
            chunk[:count], chunk[count:] = x[start : start + count], x[start] if count else 0
            yield [out.numpy()[:count] for out in compute(torch.from_numpy(chunk))]

    def run(
        self, x: np.ndarray, compute: Callable[[Tensor], Sequence[Tensor]] | None = None
    ) -> list[np.ndarray]:
        """Return the outputs of `compute`, by default `forward`, for any number of rows."""
        chunks = self.chunks(x, compute or self.forward)
        return next(chunks) if len(x) <= _CHUNK_ROWS else joined(chunks, len(x))


def joined(chunks: Iterator[list[np.ndarray]], rows: int) -> list[np.ndarray]:
    """Concatenate the chunks' outputs without holding them twice."""
    results, start = list[np.ndarray](), 0
    for outputs in chunks:
        results = results or [np.empty((rows, *out.shape[1:])) for out in outputs]
        for result, out in zip(results, outputs, strict=True):
            result[start : start + len(out)] = out
        start += len(outputs[0])
    return results


class RegressionOutputs(NamedTuple):
    """A regressor's outputs.

    The first three describe the whole distribution, and the others are its `Parts`.
    """

    mean: Tensor
    model_std: Tensor
    noise_std: Tensor
    location: Tensor
    scale: Tensor
    low: Tensor
    high: Tensor
    remote_share: Tensor
    is_binned: Tensor
    probabilities: Tensor


class _Body(NamedTuple):
    """The standardised mean of the body, its ends in the target's units, and the bins' guess."""

    mean: Tensor
    low: Tensor
    high: Tensor
    is_familiar: Tensor  # The shape is (2, rows), for the lower and the upper side.
    probabilities: Tensor | None


class RegressionPredictor(Predictor):
    """Predicts the distribution of a number from a mix of ensembles.

    Attributes:
        scales, bin_logits, remote_logits: If there are any, these networks predict the noise's
            scale, the probabilities of the bins, and that of a remote value.
    """

    calibration: NoiseModel

    def __init__(
        self,
        encoder: Encoder,
        ensembles: Sequence[FittedEnsemble],
        weights: Sequence[float],
        calibration: NoiseModel,
        *,
        units: Sequence[float],
    ) -> None:
        super().__init__(encoder, ensembles, weights)
        self.calibration, (self.centre, self.scale) = calibration, units
        self.target_range, self.target_model = TargetRange(), TargetModel()
        self.scales: FittedEnsemble | None = None
        self.bin_logits: FittedEnsemble | None = None
        self.remote_logits: FittedEnsemble | None = None

    @property
    def shape(self) -> Shape:
        return self.target_model.histogram or self.calibration.shape

    def adopt_calibration(self, other: Self, x: np.ndarray) -> None:
        """Take over the correction that `other` needed on the rows x, less the part that this
        predictor has since learned from them.
        """
        present_width, wanted = (
            predictor.run(x)[4] * np.ptp(central_interval(predictor.shape, LEVEL))
            for predictor in (self, other)
        )
        self.inflation = min(other.inflation, float(np.median(wanted / present_width)))
        theirs = other.target_model.bins
        if not (other.inflation < 1.1 if theirs is None else theirs.in_use):
            self.use_bins(NEVER)

    def use_bins(self, least_mass: float) -> None:
        if (bins := self.target_model.bins) is not None:
            self.target_model = replace(
                self.target_model, bins=replace(bins, least_mass=least_mass)
            )

    def body(self, mean: Tensor, probabilities: Tensor | None = None) -> _Body:
        """Correct the networks' standardised mean, keep it within the ends, and blend it."""
        learned, (least, most, _) = self.target_model, self.target_range
        inner = max(least, learned.ends[0]), min(most, learned.ends[1])
        weights = learned.familiarity(mean)
        is_familiar = weights > 0
        ends = torch.where(is_familiar, constants(*inner)[:, None], constants(least, most)[:, None])
        centre, scale, gain, offset = constants(
            self.centre, self.scale, learned.gain, learned.offset
        )
        bounds = ((ends - centre) / scale).unbind()
        mean = mean.clamp(*bounds)
        if learned.bins is not None and probabilities is not None and learned.bins.moves_mean:
            mean = mean + weights[0] * weights[1] * (
                learned.bins.blended(mean, probabilities) - mean
            )
        mean = mean if learned.gain == 1 else gain * mean + offset
        return _Body(mean.clamp(*bounds), ends[0], ends[1], is_familiar, probabilities)

    def _body_of(
        self,
        mean: Tensor,
        encoded: _Encoded,
        losses: tuple[Tensor, Tensor] | None,
        *,
        with_bins: bool,
    ) -> _Body:
        bins, probabilities = self.target_model.bins, None
        if with_bins and bins is not None and self.bin_logits is not None:
            probabilities = pool_probabilities(encoded.outputs(self.bin_logits))
            if losses is not None:
                probabilities = bins.with_blanks(probabilities, losses[1])
        return self.body(mean if losses is None else mean + losses[0], probabilities)

    def _remote_share(self, encoded: _Encoded) -> Tensor:
        if self.remote_logits is not None:
            return pool_probabilities(encoded.outputs(self.remote_logits))[:, 1]
        return (
            encoded.rows.new_zeros(encoded.rows.shape[0]).double() + self.target_model.remote_share
        )

    def _in_target_units(self, mean: Tensor, body: _Body) -> Tensor:
        centre, scale = constants(self.centre, self.scale)
        return (centre + scale * mean).clamp(body.low, body.high)

    def _with_remote(self, body: _Body, share: Tensor) -> Tensor:
        location = self._in_target_units(body.mean, body)
        if (remote := self.target_model.remote) is None:
            return location
        far = self.centre + self.scale * remote.moments(self.centre, self.scale)[0]
        return location + share * (location.new_tensor(far) - location)

    def point(self, x: Tensor, route: Route = PLAIN) -> tuple[Tensor]:
        encoded, losses = self._encoded(x, route)
        draws = [encoded.outputs(ensemble) for ensemble in self.ensembles]
        mean, bins = pool_members(draws, self.weights).mean(0), self.target_model.bins
        body = self._body_of(mean, encoded, losses, with_bins=bool(bins and bins.moves_mean))
        if self.target_model.remote is None:
            return (self._in_target_units(body.mean, body),)
        return (self._with_remote(body, self._remote_share(encoded)),)

    def outputs(
        self, body: _Body, model: Tensor, noise: Tensor, share: Tensor
    ) -> RegressionOutputs:
        """Join the body with the noise model's standard deviations and the remote values."""
        learned, model, noise = self.target_model, self.inflation * model, self.inflation * noise
        std = (model.square() + noise.square()).sqrt()
        variance, is_binned, probabilities = (
            std.square(),
            torch.zeros_like(std),
            std[:, None][:, :0],
        )
        if (bins := learned.bins) is not None and bins.in_use and body.probabilities is not None:
            probabilities = bins.tilted(body.probabilities, body.mean)
            is_binned = (
                body.is_familiar[0]
                & body.is_familiar[1]
                & bins.applies(body.mean, body.probabilities)
            ).double()
            of_bins = (probabilities * bins.moments[2]).sum(1) - body.mean.square()
            variance = torch.where(is_binned > 0, of_bins.clamp(min=0), variance)
        if learned.remote is not None:
            first, second = std.new_tensor(learned.remote.moments(self.centre, self.scale))
            between = share * (1 - share) * (first - body.mean).square()
            variance = (1 - share) * variance + share * (second - first.square()) + between
        if learned.remote is not None or probabilities.shape[1]:
            model = model.minimum(variance.sqrt())
            noise = (variance - model.square()).clamp(min=0).sqrt()
        unit, location = std.new_tensor(self.scale), self._in_target_units(body.mean, body)
        whole = self._with_remote(body, share), unit * model, unit * noise
        return RegressionOutputs(
            *whole, location, unit * std, body.low, body.high, share, is_binned, probabilities
        )

    def forward(self, x: Tensor, route: Route = PLAIN) -> RegressionOutputs:
        encoded, losses = self._encoded(x, route)
        draws = [encoded.outputs(ensemble) for ensemble in self.ensembles]
        mean = pool_members(draws, self.weights).mean(0)
        log_scale = torch.zeros_like(mean)
        if self.scales is not None:
            log_scale = pool_scales(encoded.outputs(self.scales))
        model, noise = self.calibration.stds(pool_variances(draws, self.weights, mean), log_scale)
        if losses is not None:
            model = (model.square() + losses[1]).sqrt()
        body = self._body_of(mean, encoded, losses, with_bins=True)
        return self.outputs(body, model, noise, self._remote_share(encoded))

    def distribution(self, outputs: Sequence[np.ndarray]) -> PredictiveDistribution:
        """Return the distribution that these arrays describe.

        They are the fields of `RegressionOutputs`.
        """
        mean, model, noise, location, scale, low, high, share, is_binned, probabilities = outputs
        learned, binned = self.target_model, None
        if learned.bins is not None and probabilities.shape[1]:
            binned = BinnedRows(learned.bins.marginal, learned.bins.levels, probabilities)
        parts = Parts(
            location, scale, low, high, learned.atoms, binned, is_binned > 0, learned.remote, share
        )
        return PredictiveDistribution(
            mean, model, noise, self.shape, self.target_range, parts=parts
        )


class ClassPredictor(Predictor):
    """Returns the probabilities, and their entropy's parts from the model and from the noise.

    Attributes:
        priors: A row with blanks keeps exp(their effect) of its probabilities, and the rest goes to
            the classes in these shares.
        conformal_scores: Evenly spaced quantiles of the probability that held-out rows gave their
            own class.
        class_scores: The same for the rows of each class, with at most one for each row.
    """

    calibration: TemperatureScaling

    def __init__(
        self,
        encoder: Encoder,
        ensembles: Sequence[FittedEnsemble],
        weights: Sequence[float],
        calibration: TemperatureScaling,
    ) -> None:
        super().__init__(encoder, ensembles, weights)
        self.calibration, self.priors = calibration, list[float]()
        self.conformal_scores, self.class_scores = list[float](), list[list[float]]()

    def adopt_calibration(self, other: Self, x: np.ndarray) -> None:
        self.inflation, self.conformal_scores = other.inflation, other.conformal_scores
        self.class_scores = other.class_scores

    def _pooled(
        self, x: Tensor, route: Route, *, with_entropy: bool
    ) -> tuple[Tensor, Tensor | None]:
        (encoded, losses), own = self._encoded(x, route), self.calibration
        scaling = TemperatureScaling(own.inverse_temperature / self.inflation, own.label_smoothing)
        draws = [encoded.outputs(ensemble) for ensemble in self.ensembles]
        probabilities, noise = pool_classes(draws, self.weights, scaling, with_entropy=with_entropy)
        if losses is not None:
            kept = losses[0].exp()[:, None]
            probabilities = kept * probabilities + (1 - kept) * x.new_tensor(self.priors)
            if noise is not None:
                noise = torch.where(losses[0] < 0, noise.minimum(_entropy(probabilities)), noise)
        return probabilities, noise

    def point(self, x: Tensor, route: Route = PLAIN) -> tuple[Tensor]:
        return (self._pooled(x, route, with_entropy=False)[0],)

    def forward(self, x: Tensor, route: Route = PLAIN) -> tuple[Tensor, Tensor, Tensor]:
        probabilities, noise = self._pooled(x, route, with_entropy=True)
        assert noise is not None
        return probabilities, (_entropy(probabilities) - noise).clamp(min=0), noise
