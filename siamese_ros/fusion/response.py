"""Fits the relative response of two cameras: a tone curve, a colour matrix and a spectrum."""

from dataclasses import replace

import numpy as np

from siamese_ros.inference.resampling import GREY_LEVELS, PhotometricModel

_KNOTS = 255 * np.linspace(0, 1, 13) ** 1.7  # denser in the shadows, where a gamma curves most
_CURVATURE_SCALE = 20.0  # grey levels, over which the curvature penalty's factor grows by 1
_GAMMAS = np.geomspace(1 / 3, 3, 23)
_ITERATION_COUNT = 4
# Quadratic penalties, relative to the residual variance: on a change of the curve's slope, on an
# off-diagonal entry of the colour matrix, and on a coefficient of the shading or the spectrum.
_CURVATURE_PENALTY, _CROSSTALK_PENALTY, _COEFFICIENT_PENALTY = 0.003, 0.1, 0.3
_MIN_OUTLIER_VARIANCE, _QUANTISATION_VARIANCE = 1.0, 0.3  # squared grey levels
# A basis of the changes of a spectrum that preserve white.
_SPECTRUM_BASIS = np.array([[1, -1, 0], [0, -1, 1]])


def fit_response(near: np.ndarray, far: np.ndarray, weights: np.ndarray) -> PhotometricModel:
    """Fit the response to aligned thumbnails (H, W, C), with one of `weights` per value of `far`.

    This solves spectrum · near · (1 + shading) = mix · curve(far) by Gauss-Newton iteration. The
    curve is a gamma with a regularised piecewise-linear correction. The shading is a polynomial,
    and is fitted only so that vignetting is not attributed to the curve.
    """
    identity = PhotometricModel.make_identity(near.shape[2], far.shape[2])
    mask = weights.max(axis=2) > 0
    mask[::2] = mask[:, ::2] = False  # a quarter of the pixels suffices
    near_values, far_values, weights = identity.apply_spectrum(near)[mask], far[mask], weights[mask]
    weights = weights / weights.sum()
    basis = _SPECTRUM_BASIS if near.shape != far.shape else np.empty((0, near.shape[2]))
    shading_terms = near_values[..., None] * _compute_polynomial(mask, weights.sum(axis=1))[:, None]
    spectrum_terms = (near[mask] @ basis.T)[:, None].repeat(far.shape[2], 1)
    regressors = np.dstack([shading_terms, spectrum_terms])

    gamma = _select_gamma(near_values, far_values, weights)
    far_values = _apply_gamma(far_values, gamma)
    knot_values, mix, coefficients = _solve_response(near_values, far_values, regressors, weights)
    curve = np.interp(_apply_gamma(GREY_LEVELS, gamma), _KNOTS, knot_values)
    curve = np.maximum.accumulate(curve.clip(0))
    scale = max(curve[-1], 1) / 255
    spectrum = identity.spectrum + coefficients[shading_terms.shape[2] :] @ basis
    fields = {"curve": curve / scale, "mix": mix * scale, "spectrum": spectrum}
    return replace(identity, **{name: value.astype(np.float32) for name, value in fields.items()})


def _select_gamma(near: np.ndarray, far: np.ndarray, weights: np.ndarray) -> float:
    """Return the gamma of `far` (N, C) that maximises its correlation with `near`."""
    channel = near.shape[1] // 2  # green represents all channels
    weights = weights[:, channel] / (weights[:, channel].sum() + 1e-9)
    candidates = _apply_gamma(far[:, channel], _GAMMAS[:, None])
    candidates -= candidates @ weights[:, None]
    covariances = candidates @ (weights * near[:, channel])
    correlations = covariances / (candidates**2 @ weights + 1e-9) ** 0.5
    return float(_GAMMAS[correlations.argmax()])


def _apply_gamma(values: np.ndarray, gamma: float | np.ndarray) -> np.ndarray:
    return 255 * (values.clip(0) / 255) ** gamma


def _compute_polynomial(mask: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the shading terms (N, 6) at the pixels of `mask`, with a weighted mean of 0."""
    y, x = 2 * np.array(mask.nonzero()) / np.array(mask.shape)[:, None] - 1
    terms = np.stack([x, y, x * x, x * y, y * y, (x * x + y * y) ** 2], 1)
    return terms - weights @ terms


def _solve_response(
    near: np.ndarray, far: np.ndarray, regressors: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Solve near + regressors · c = mix · curve(far). Return the curve at `_KNOTS`, mix and c."""
    _, channels, term_count = regressors.shape
    hat_basis = np.stack([np.interp(far, _KNOTS, row) for row in np.eye(len(_KNOTS))], 2)
    knot_values, coefficients = _KNOTS, np.zeros(term_count)
    mix = np.diag(((weights * near).sum(0) + 0.1) / ((weights * far).sum(0) + 0.1))
    residuals, robust_weights, variance = near - far @ mix.T, weights, 1.0
    for _ in range(_ITERATION_COUNT):
        parameters = np.r_[knot_values, mix.ravel(), coefficients]
        prior = variance * _make_prior(channels, term_count)
        mix_jacobian = np.einsum("ij,nk->nijk", np.eye(channels), hat_basis @ knot_values)
        mix_jacobian = mix_jacobian.reshape(*near.shape, mix.size)
        jacobian = np.dstack([mix @ hat_basis, mix_jacobian, -regressors])
        jacobian = jacobian.reshape(near.size, len(parameters))
        weighted = jacobian.T * robust_weights.ravel()
        hessian = weighted @ jacobian + prior + _make_damping(channels, term_count)
        parameters += np.linalg.solve(hessian, weighted @ residuals.ravel() - prior @ parameters)
        knot_values, mix, coefficients = np.split(parameters, [len(knot_values), -term_count])
        mix = mix.reshape(channels, channels)

        residuals = near + regressors @ coefficients - hat_basis @ knot_values @ mix.T
        squares = np.square(residuals).mean(axis=1, keepdims=True)
        mean_square = (robust_weights * squares).sum()
        robust_weights = weights / (squares + mean_square + _MIN_OUTLIER_VARIANCE)
        robust_weights /= robust_weights.sum()
        variance = (robust_weights * squares).sum() + _QUANTISATION_VARIANCE
    return knot_values, mix, coefficients


def _make_prior(channels: int, term_count: int) -> np.ndarray:
    """Return the information matrix of a prior of a linear curve, no crosstalk and no shading."""
    knot_count = len(_KNOTS)
    curvature = np.diff(np.diff(np.eye(knot_count), axis=0) / np.diff(_KNOTS)[:, None], axis=0)
    curvature *= 1 + _KNOTS[1:-1, None] / _CURVATURE_SCALE
    crosstalk = _CROSSTALK_PENALTY * (1 - np.eye(channels).ravel())
    prior = np.diag(
        np.r_[np.zeros(knot_count), crosstalk, np.full(term_count, _COEFFICIENT_PENALTY)]
    )
    prior[:knot_count, :knot_count] = _CURVATURE_PENALTY * curvature.T @ curvature
    return prior


def _make_damping(channels: int, term_count: int) -> np.ndarray:
    """Return a damping matrix that fixes green's gain, the scale gauge of the curve and `mix`."""
    damping = np.full(len(_KNOTS) + channels**2 + term_count, 1e-8)
    damping[len(_KNOTS) + channels**2 // 2] = 100
    return np.diag(damping)
