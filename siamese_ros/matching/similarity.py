"""The matching paper's correlation distribution, divergence and similarity network."""

import json
import math
from functools import cache

import cv2
import numpy as np

from siamese_ros.inference import Model
from siamese_ros.mapping.features import GRID_SIZE, ShallowFeatures
from siamese_ros.matching.results import Similarity


@cache
def compute_grid_cells(columns: int, rows: int) -> np.ndarray:
    """Return the (column, row) of each patch, shape (N, 2)."""
    return np.indices((rows, columns))[::-1].reshape(2, -1).T.copy()


@cache
def compute_manhattan_distances(columns: int, rows: int) -> np.ndarray:
    """Return the pairwise distances (N, N) between patches, in cells."""
    cells = compute_grid_cells(columns, rows)
    return np.abs(cells[:, None] - cells).sum(axis=2).astype(np.float32)


class Correlator:
    """The similarity of two images' unit patch descriptors, with the model's trained constants."""

    def __init__(self, model: Model) -> None:
        self._inverse_variance = float(model.metadata["sigma"]) ** -2
        self._weights = np.array(json.loads(model.metadata["similar_weights"]), np.float32)
        self._ones = np.ones((len(self._weights), 1), np.float32)

    def _compute_distribution(self, cosines: np.ndarray) -> np.ndarray:
        """Return φ, the row softmax of -C²/2σ². For unit descriptors, C² = 2 - 2 cos."""
        phi = cosines - 1
        phi *= self._inverse_variance
        cv2.exp(phi, phi)
        phi *= 1 / (phi @ self._ones)
        return phi

    def compute_similarity(
        self, query: ShallowFeatures, cosines: np.ndarray, weights: np.ndarray
    ) -> Similarity:
        """Return the similarity for the `cosines` (N, N) of `query`, with row `weights` (N,).

        Untextured patches spread φ even for identical images, so the query's self-correlation is
        subtracted.
        """
        phi = self._compute_distribution(cosines)
        self_phi = self._compute_distribution(query.patches @ query.patches.T)
        # The improved KL divergence weights |φ - ζ| by a distance that is 0 wherever ζ is not.
        difference = np.subtract(phi, self_phi, out=self_phi)
        excess = np.einsum("ij,ij->i", difference, compute_manhattan_distances(*GRID_SIZE))
        divergences = np.maximum(excess, 0) * weights / (float(weights.sum()) / len(weights) + 1e-6)
        value = 1 - abs(math.tanh(self._weights @ divergences))
        return Similarity(value, float(divergences.sum()) / len(divergences), phi)
