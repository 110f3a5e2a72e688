"""A Gaussian process over configurations: what the trials so far say of those not yet tried.

Optuna's own draws from a box of parameters, and cannot score a list of legal configurations.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import optimize
from scipy.spatial.distance import cdist

from tuner.measure.threads import one_thread

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]

# The cost is cubic in the trials that the process is given, so a long run gives it a selection.
_MOST_TRIALS = 256
# The weights are fitted at this many trials, and again whenever the trials have grown by a quarter.
_FIRST_FIT, _GROWTH = 8, 1.25
# The log-normal priors of a feature's weight and of the noise: their medians, and their spread.
_WEIGHT, _NOISE, _SPREAD = 0.15, 0.02, 1.25
# The variance of the unknown mean, and the least noise, which keeps a covariance invertible.
_OFFSET, _JITTER = 0.5, 1e-4


class Features:
    """Configurations as points. `settings[p][codes[c, p]]` is parameter p of configuration c."""

    def __init__(self, codes: Indices, settings: Sequence[Sequence[Any]]) -> None:
        self.codes = codes
        scales = [
            scale[column]
            for column, values in zip(codes.T, settings, strict=True)
            for scale in _scales(values)
        ]
        self._scales = np.reshape(scales, (len(scales), len(codes))).T
        self.count = codes.shape[1] + len(scales)

    def gaps(self, rows: Indices) -> Floats:
        """The squared distance in each feature between each two rows."""
        codes, scales = self.codes[rows].T, self._scales[rows].T
        differs = codes[:, :, None] != codes[:, None]
        return np.concatenate([differs, np.square(scales[:, :, None] - scales[:, None])])

    def distances(self, rows: Indices, others: Indices, weights: Floats) -> Floats:
        """The weighted sum of the gaps between each row and each of `others`."""
        of_codes, of_scales = np.split(weights, [self.codes.shape[1]])
        total: Floats = cdist(self.codes[rows], self.codes[others], "hamming", w=of_codes)
        total *= of_codes.sum()
        if of_scales.size:
            total += cdist(self._scales[rows], self._scales[others], "sqeuclidean", w=of_scales)
        return total


def _scales(values: Sequence[Any]) -> Iterator[Floats]:
    """What makes two settings alike, besides being equal. The fit finds out which of it matters."""
    places = [place for place, value in enumerate(values) if is_number(value)]
    numbers = np.array([values[place] for place in places], dtype=float)
    if len(set(numbers)) <= 2:
        return
    is_size = numbers.min() > 0
    order = np.log(numbers) if is_size else np.unique(numbers, return_inverse=True)[1]
    scale = np.full(len(values), 0.5)
    scale[places] = (order - order.min()) / np.ptp(order)
    yield 1.5 * scale
    # Hardware comes in powers of two, so 128 may be more like 32 than like 112.
    is_power = np.frexp(numbers)[0] == 0.5
    if is_size and np.count_nonzero(~is_power) > 1:
        scale = np.zeros(len(values))
        scale[places] = is_power
        yield 0.7 * scale


def is_number(value: object) -> bool:
    """Whether a setting is an int or a float that a double holds exactly."""
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) <= 2**53


class GaussianProcess:
    """It has a Matérn 3/2 kernel, and learns a weight for each feature."""

    def __init__(self, features: Features) -> None:
        self._features = features
        self._prior = np.log([*[_WEIGHT] * features.count, _NOISE])
        self._log_weights = self._prior
        self._next_fit: float = _FIRST_FIT

    def predict(
        self, rows: Indices, targets: Floats, candidates: Indices, pending: Indices
    ) -> tuple[Floats, Floats, float]:
        """The mean and the deviation at each candidate, and the deviation of the noise.

        `rows` are in the order tried, and their targets are not all equal. `pending` rows have no
        target yet. They lower the deviation around them, which spreads the lookahead out.
        """
        kept = _selection(targets)
        is_due, mean = len(rows) >= self._next_fit, targets.mean()
        with one_thread():  # The algebra is in torch, because numpy has no such switch.
            centred = torch.from_numpy(targets[kept] - mean)
            if is_due:
                self._fit(rows[kept], centred)
                self._next_fit = _GROWTH * len(rows)
            known = np.concatenate([rows[kept], pending[-_MOST_TRIALS:]])
            weights, noise = np.exp(self._log_weights[:-1]), math.exp(self._log_weights[-1])
            distances = self._features.distances(np.append(known, candidates), known, weights)
            among, across = _covariance(torch.from_numpy(distances)).tensor_split([len(known)])
            factor, count = _cholesky(among, noise), len(kept)
            whitened = _solve(factor[:count, :count], centred[:, None])[:, 0]
            shares = _solve(factor, across.T)
            amplitude = float(whitened.square().mean())
            variances = amplitude * (1 + _OFFSET - shares.square().sum(0)).clamp(min=1e-6)
            means = (whitened @ shares[:count]).numpy() + mean
            return means, variances.sqrt().numpy(), math.sqrt(amplitude * noise)

    def _fit(self, rows: Indices, targets: torch.Tensor) -> None:
        """A few steps from the last fit towards the most probable weights."""
        gaps, count = torch.from_numpy(self._features.gaps(rows)).flatten(1), len(rows)

        def loss_and_gradient(log_weights: Floats) -> tuple[float, Floats]:
            weights = torch.from_numpy(log_weights).exp()
            distances = (weights[:-1] @ gaps).view(count, count)
            factor = _cholesky(_covariance(distances), float(weights[-1]))
            inverse = torch.cholesky_inverse(factor)
            solved = inverse @ targets
            amplitude = targets @ solved / count  # The likeliest, given the weights.
            loss = count / 2 * amplitude.log() + factor.diagonal().log().sum()
            by_covariance = (inverse - solved.outer(solved) / amplitude) / 2
            by_distance = by_covariance * -1.5 * (-(3 * distances).sqrt()).exp()
            by_weight = torch.cat([gaps @ by_distance.flatten(), by_covariance.trace()[None]])
            surprise = (log_weights - self._prior) / _SPREAD
            gradient = (by_weight * weights).numpy() + surprise / _SPREAD
            return float(loss) + np.square(surprise).sum() / 2, gradient

        self._log_weights = optimize.minimize(
            loss_and_gradient,
            self._log_weights,
            jac=True,
            method="L-BFGS-B",
            bounds=optimize.Bounds(-8, 3),
            options={"maxiter": 8, "maxfun": 12},
        ).x


def _selection(targets: Floats) -> Indices:
    """Of too many trials: the lowest, the latest, and an even spread of the rest."""
    trials, third = np.arange(len(targets)), _MOST_TRIALS // 3
    if len(trials) <= _MOST_TRIALS:
        return trials
    kept = np.union1d(np.argsort(targets, kind="stable")[:third], trials[-third:])
    rest = np.setdiff1d(trials, kept)
    spread = np.linspace(0, len(rest) - 1, _MOST_TRIALS - len(kept), dtype=np.intp)
    return np.append(kept, rest[spread])


def _covariance(distances: torch.Tensor) -> torch.Tensor:
    radii = (3 * distances).sqrt_()
    return radii.neg().exp_().mul_(radii.add_(1)).add_(_OFFSET)


def _cholesky(covariance: torch.Tensor, noise: float) -> torch.Tensor:
    noisy = covariance.clone()
    noisy.diagonal().add_(noise + _JITTER)
    factor: torch.Tensor = torch.linalg.cholesky(noisy)
    return factor


def _solve(factor: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    solved: torch.Tensor = torch.linalg.solve_triangular(factor, right, upper=False)
    return solved
