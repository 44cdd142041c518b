"""Matching of the patches of two images, with a score of their overlap."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from itertools import repeat

import cv2
import numpy as np

from siamese_ros.arrays import resize_image
from siamese_ros.geometry.correspondences import NO_CORRESPONDENCES, Correspondences
from siamese_ros.mapping.features import GRID_SIZE, DeepFeatures, ShallowFeatures
from siamese_ros.matching.similarity import compute_grid_cells

_MIN_WARP_MATCHES = 6
_SOFTMAX_TEMPERATURE = 0.1  # of the cosines that locate a patch between cells
_CELLS = compute_grid_cells(*GRID_SIZE).astype(np.int8)
_PATCH_INDICES = np.arange(len(_CELLS))
_CHEBYSHEV_DISTANCES = np.abs(_CELLS[None] - _CELLS[:, None]).max(axis=2)

# The neighbours (24, N) within two cells. At the border, they are padded with the patch itself.
_NEAREST = np.argsort(_CHEBYSHEV_DISTANCES, axis=0, kind="stable")[1:25]
_NEIGHBOURS = np.where(
    _CHEBYSHEV_DISTANCES[_NEAREST, _PATCH_INDICES] <= 2, _NEAREST, _PATCH_INDICES
)
_PADDING_COUNTS = (_NEIGHBOURS == _PATCH_INDICES).sum(axis=0)
# A patch's weight (N, 25) by its count of neighbours with the same displacement. It rises from 0
# at 20% of the neighbours to 1 at 50%.
_SUPPORT_FRACTIONS = (np.arange(25) - _PADDING_COUNTS[:, None]) / (24 - _PADDING_COUNTS[:, None])
_SUPPORT_WEIGHTS = ((_SUPPORT_FRACTIONS - 0.2) / 0.3).clip(0, 1).astype(np.float32)


@dataclass(frozen=True, eq=False)
class PatchMatches:
    """The match of each query patch i to the reference patch `match_indices[i]`, with `weights[i]`.

    `score` is 1 for identical images. `displacements` (N, 2) are in cells. `margins` (N,) are the
    unweighted cosines minus the baseline similarity, and `max_margins` (N,) their upper bounds.
    """

    score: float
    match_indices: np.ndarray
    weights: np.ndarray
    displacements: np.ndarray
    margins: np.ndarray
    max_margins: np.ndarray

    @property
    def mean_displacement(self) -> np.ndarray:
        """The weighted mean displacement (2,) in cells."""
        return self.weights @ self.displacements / (self.weights.sum() + 1e-6)

    def compute_overlap_weights(self, query: DeepFeatures) -> np.ndarray:
        """Return patch weights (N,), near 0 if untextured, dark or outside the overlap."""
        warp = self.fit_warp(GRID_SIZE, GRID_SIZE)
        warped = _get_homogeneous_centres(GRID_SIZE) @ (np.eye(2, 3) if warp is None else warp).T
        in_overlap = ((warped > 0) & (warped < np.subtract(GRID_SIZE, 0.5))).all(axis=1)
        brightness = resize_image(query.shallow.thumbnail, GRID_SIZE).ravel()
        exposure = np.clip(brightness / (0.15 * brightness.max() + 1) - 0.5, 0, 1)
        return query.shallow.texture * exposure * in_overlap * self.max_margins + 1e-4

    def compute_score_spread(self, query: DeepFeatures) -> float:
        """Return the difference between the best and the worst local score in the overlap.

        It is high if one object appears in two different scenes.
        """
        weights = self.compute_overlap_weights(query)
        local_sums, local_weights = (
            cv2.blur(values.reshape(GRID_SIZE[::-1]), (3, 3)).ravel()
            for values in (weights * self.margins / (self.max_margins + 1e-3), weights)
        )
        local_scores = local_sums / local_weights
        order = np.argsort(local_scores)
        quantiles = weights[order].cumsum() / weights.sum()
        worst, best = np.interp((0.2, 0.85), quantiles, local_scores[order])
        return float(best - worst)

    def compute_illumination_similarity(self, query: np.ndarray, reference: np.ndarray) -> float:
        """Return from 0, for day against night, to 1, if matched patches keep their brightness."""
        is_matched = self.weights > 0
        query_means, reference_means = (
            resize_image(grey, GRID_SIZE).ravel().astype(np.float32) for grey in (query, reference)
        )
        a, b = query_means[is_matched], reference_means[self.match_indices[is_matched]]
        if len(a) < 8 or min(a.std(), b.std()) < 5:  # no evidence of an illumination change
            return 1.0
        return float(np.interp(np.corrcoef(a, b)[0, 1], (0.3, 0.8), (0, 1)))

    def fit_warp(
        self, query_size: tuple[int, int], reference_size: tuple[int, int]
    ) -> np.ndarray | None:
        """Fit a coarse similarity transform (2, 3) from query pixels to reference pixels."""
        if np.count_nonzero(self.weights) < _MIN_WARP_MATCHES:
            return None
        centres = _get_homogeneous_centres(query_size)
        matched = np.concatenate([centres, centres[self.match_indices]], axis=1)
        moments = (centres.T * self.weights) @ matched
        (xx, _, x, xu, xv, _), (_, yy, y, yu, yv, _), (*_, u, v, total) = moments.tolist()
        # Weighted least squares of u + iv = scale * (x + iy) + shift, with a complex scale.
        query_mean, reference_mean = complex(x, y) / total, complex(u, v) / total
        covariance = complex(xu + yv, xv - yu) - total * query_mean.conjugate() * reference_mean
        scale = covariance / (xx + yy - total * abs(query_mean) ** 2)
        shift = reference_mean - scale * query_mean
        warp = np.array(
            [[scale.real, -scale.imag, shift.real], [scale.imag, scale.real, shift.imag]]
        )
        if query_size == reference_size:
            return warp
        return warp * np.divide(reference_size, query_size)[:, None]


def compute_warp_angle_deg(warp: np.ndarray | None) -> float:
    """Return the rotation of `warp`, within the ±15° that patches resolve; 0 if it is scaled."""
    if warp is None or not 0.75 < math.hypot(warp[1, 0], warp[0, 0]) < 1.33:
        return 0.0
    return float(np.clip(math.degrees(math.atan2(warp[1, 0], warp[0, 0])), -15, 15))


def compute_patch_centres(size: tuple[int, int]) -> np.ndarray:
    """Return the receptive field centres (N, 2) in pixels. They are at a quarter of each cell."""
    return (_CELLS + 0.25) * np.divide(size, GRID_SIZE)


@lru_cache(maxsize=4)
def _get_homogeneous_centres(size: tuple[int, int]) -> np.ndarray:
    return np.column_stack([compute_patch_centres(size), np.ones(len(_CELLS))])


def match_patches_batch(
    cosine_matrices: Iterable[np.ndarray], baseline: np.ndarray
) -> list[PatchMatches]:
    """Return the locally consistent mutual nearest neighbours for each cosine matrix (N, N).

    A match is weighted by its margin over `baseline` (N,), the expected cosine with an unrelated
    image. One batch is much faster than separate calls.
    """
    maxima = []
    for cosines in cosine_matrices:
        nearest = cosines.argmax(axis=1)
        column_maximum = cv2.reduce(cosines, 0, cv2.REDUCE_MAX)[0, nearest]
        maxima.append((nearest, cosines[_PATCH_INDICES, nearest], column_maximum))
    if not maxima:
        return []
    indices, row_maxima, column_maxima = map(np.array, zip(*maxima, strict=True))
    displacements = _CELLS.take(indices, axis=0) - _CELLS
    difference_x, difference_y = (
        np.abs(component.take(_NEIGHBOURS, axis=1) - component[:, None])
        for component in displacements.transpose(2, 0, 1)
    )
    support = (np.maximum(difference_x, difference_y) <= 1).sum(axis=1, dtype=np.uint8)
    margins, max_margins = row_maxima - baseline, 1 - baseline
    is_mutual = row_maxima >= column_maxima
    weights = np.maximum(margins, 0) * is_mutual * _SUPPORT_WEIGHTS[_PATCH_INDICES, support]
    scores = (weights.sum(axis=1) / (max_margins.sum() + 1e-6)).tolist()
    return list(
        map(PatchMatches, scores, indices, weights, displacements, margins, repeat(max_margins))
    )


def match_patches(
    query: DeepFeatures | ShallowFeatures,
    reference: DeepFeatures | ShallowFeatures,
    baseline: np.ndarray,
) -> PatchMatches:
    """Apply `match_patches_batch` to `query` and `reference`, which come from the same exit."""
    return match_patches_batch([query.patches @ reference.patches.T], baseline)[0]


def locate_patches(
    cosines: np.ndarray,
    baseline_similarity: np.ndarray,
    size: tuple[int, int],
    reference_size: tuple[int, int],
) -> Correspondences:
    """Return the matched patches' centres and their positions in the reference, to 1/3 cell."""
    (matches,) = match_patches_batch([cosines], baseline_similarity)
    is_matched = matches.weights > 0
    if np.count_nonzero(is_matched) < _MIN_WARP_MATCHES:
        return NO_CORRESPONDENCES
    is_adjacent = _CHEBYSHEV_DISTANCES[matches.match_indices[is_matched]] <= 1
    weights = np.exp(cosines[is_matched] / _SOFTMAX_TEMPERATURE) * is_adjacent
    positions = weights @ compute_patch_centres(reference_size) / weights.sum(axis=1, keepdims=True)
    return Correspondences(compute_patch_centres(size)[is_matched], positions)
