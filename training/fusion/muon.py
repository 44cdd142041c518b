"""The Muon optimiser (K. Jordan et al.). PyTorch's implementation rejects convolution kernels."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.95
_WEIGHT_DECAY = 0.1
_ADAM_UPDATE_RMS = 0.2  # Muon updates are scaled to this, so both optimisers share a learning rate


class Muon(torch.optim.AdamW):
    """An optimiser with orthogonalised momentum for `kernels`, and AdamW for the remainder."""

    def __init__(
        self, parameters: Iterable[Tensor], kernels: list[Tensor], learning_rate: float
    ) -> None:
        adam_parameters = [
            parameter
            for parameter in parameters
            if not any(parameter is kernel for kernel in kernels)
        ]
        super().__init__([{"params": adam_parameters}, {"params": kernels}], learning_rate)

    def step(self, closure: Any = None) -> Any:
        loss = closure() if closure else None
        learning_rate = self.param_groups[1]["lr"]
        for kernel in self.param_groups[1]["params"]:
            gradient = kernel.grad.flatten(1)
            kernel.grad = None  # AdamW skips parameters without a gradient
            state = self.state[kernel]
            state.setdefault("step", torch.tensor(0.0))  # AdamW requires this key to resume
            momentum = state.setdefault("momentum", torch.zeros_like(gradient))
            momentum.lerp_(gradient, 1 - _MOMENTUM)
            direction = _orthogonalise_matrix(gradient.lerp(momentum, _MOMENTUM))
            scale = _ADAM_UPDATE_RMS * max(direction.shape) ** 0.5
            kernel.data.mul_(1 - learning_rate * _WEIGHT_DECAY)
            kernel.data.sub_(direction.view_as(kernel), alpha=learning_rate * scale)
        super().step()
        return loss


def _orthogonalise_matrix(matrix: Tensor) -> Tensor:
    """Return `matrix` with all singular values near 1, by Newton-Schulz iteration."""
    x = matrix / (matrix.norm() + 1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
    return x
