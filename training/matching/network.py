"""The matching paper's Siamese network, with an interchangeable encoder."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from siamese_ros.mapping.features import GRID_SIZE
from siamese_ros.matching.similarity import compute_manhattan_distances
from training.matching.encoders import PaperEncoder

CONTRASTIVE_MARGIN = 1.0


def flatten_patches(patches: Tensor) -> Tensor:
    """Reshape `patches` from (B, D, rows, columns) to (B, N, D)."""
    return patches.flatten(2).transpose(1, 2)


class SiameseNetwork(nn.Module):
    """The paper's correlation distribution, divergence and "similar network" on a patch grid.

    A test checks that `compare_patches` equals the run-time implementation of the similarity.
    """

    distances: Tensor

    def __init__(
        self, encoder: nn.Module, grid: tuple[int, int], sigma: float, plain_kl: bool = False
    ) -> None:
        super().__init__()
        self.encoder, self.sigma, self.plain_kl = encoder, sigma, plain_kl
        self.register_buffer(
            "distances", torch.tensor(compute_manhattan_distances(*grid)), persistent=False
        )
        self.similar = nn.Linear(len(self.distances), 1, bias=False)
        # With this initialisation, a uniform φ gives a similarity of about 0.03.
        nn.init.constant_(self.similar.weight, 2.1 / self.distances.mean().item())

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return L2-normalised patch descriptors (B, N, D) and the patch weights (B, N)."""
        return flatten_patches(self.encoder(images)), self.compute_patch_weights(images)

    def compute_patch_weights(self, images: Tensor) -> Tensor:
        """Return the weight (B, N) of every row of φ, which is uniform in the paper."""
        return images.new_ones(len(images), len(self.distances))

    def compute_row_divergences(self, query: Tensor, reference: Tensor) -> Tensor:
        """Return the divergence (B, N) of every row of φ from the identity ζ."""
        log_phi = ((query @ reference.transpose(1, 2) - 1) / self.sigma**2).log_softmax(2)
        if self.plain_kl:
            return -log_phi.diagonal(dim1=1, dim2=2)
        return (log_phi.exp() * self.distances).sum(2)

    def compare_patches(
        self, query: Tensor, reference: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the similarity (B,), which is 1 for equal images, and the divergence D (B,)."""
        rows = self.compute_row_divergences(query, reference)
        rows = rows * weights / (weights.mean(1, keepdim=True) + 1e-6)
        return 1 - self.similar(rows / rows.shape[1])[:, 0].tanh().abs(), rows.mean(1)

    def compute_pair_loss(self, first: Tensor, second: Tensor, labels: Tensor) -> Tensor:
        """Return the similarity's BCE plus the contrastive loss on D, for binary `labels` (B,)."""
        patches, weights = self(torch.cat([first, second]))
        pair_count = len(first)
        similarity, divergence = self.compare_patches(
            patches[:pair_count], patches[pair_count:], weights[:pair_count]
        )
        positive_loss = labels * divergence**2
        negative_loss = (1 - labels) * (CONTRASTIVE_MARGIN - divergence).relu() ** 2
        contrastive = positive_loss + negative_loss
        bce = functional.binary_cross_entropy(similarity.clamp(1e-6, 1 - 1e-6), labels)
        return bce + contrastive.mean() / 2


class PaperNetwork(SiameseNetwork):
    """The paper's configuration, with options for its ablations."""

    def __init__(self, squeeze_excite: bool = True, plain_kl: bool = False) -> None:
        super().__init__(PaperEncoder(squeeze_excite), grid=(4, 4), sigma=0.3, plain_kl=plain_kl)


class ShippedNetwork(SiameseNetwork):
    """The larger configuration. It downweights textureless patches and removes self-divergence."""

    def __init__(self, encoder: nn.Module) -> None:
        super().__init__(encoder, GRID_SIZE, sigma=0.24)

    def compute_patch_weights(self, images: Tensor) -> Tensor:
        downsampled = functional.avg_pool2d(images, 2)
        local_mean = functional.avg_pool2d(downsampled, 3, 1, 1, count_include_pad=False)
        return (functional.avg_pool2d((downsampled - local_mean).abs(), 8) * 12).tanh().flatten(1)

    def compute_row_divergences(self, query: Tensor, reference: Tensor) -> Tensor:
        divergences = super().compute_row_divergences(query, reference)
        return (divergences - super().compute_row_divergences(query, query)).relu()
