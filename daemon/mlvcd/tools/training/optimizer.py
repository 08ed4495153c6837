"""The optimizer: Muon for convolution kernels, and Adam for biases and gains."""

from collections.abc import Mapping

import torch
from torch import Tensor

# The transforms must reconstruct large coefficients almost exactly, and the memory is a feedback loop.
LR_MULTIPLIERS = {"detail_": 0.1, "memory.keep": 0.2, "q.": 0.5}
# These layers must map zero to zero, or a static scene would drift.
NON_POSITIVE_BIAS_PREFIXES = ("context.", "motion_out.")
MOMENTUM, ADAM_BETA2, ADAM_LR_MULTIPLIER = 0.93, 0.99, 0.15
MAX_NORM_RATIO = 1.5  # gradients are clipped to this multiple of the running average of their norm


def _orthogonalize_kernel(kernel: Tensor) -> Tensor:
    """Move all singular values close to 1 by Newton-Schulz iteration."""
    matrix = kernel.flatten(1)
    is_tall = matrix.shape[0] > matrix.shape[1]
    x = (matrix.T if is_tall else matrix) / (matrix.norm() + 1e-20)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
    return torch.reshape(x.T if is_tall else x, kernel.shape)


def _compute_step_scale(name: str, weight: Tensor) -> Tensor:
    """Return each element's step size. In a kernel, it is proportional to the row and column norms."""
    multiplier = next((value for prefix, value in LR_MULTIPLIERS.items() if name.startswith(prefix)), 1.0)
    if weight.dim() < 4:
        return torch.full_like(weight, multiplier * ADAM_LR_MULTIPLIER)
    energy = weight.square()
    rows, columns = energy.sum((1, 2, 3), keepdim=True), energy.mean((0, 2, 3), keepdim=True)
    return multiplier * (rows * columns / energy.mean()).sqrt()


class MuonOptimizer:
    """Updates `weights` in place. The keys of `state` are part of the checkpoint format."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self.weights = weights
        self.state = {"usual": next(iter(weights.values())).new_zeros(())}  # the average gradient norm
        for name, weight in weights.items():
            self.state[f"unit.{name}"] = _compute_step_scale(name, weight.detach())
            self.state[f"mean.{name}"] = torch.zeros_like(weight)
            self.state[f"square.{name}"] = torch.zeros_like(weight if weight.dim() < 4 else weight.sum())

    def step(self, loss: Tensor, learning_rate: float) -> None:
        gradients = torch.autograd.grad(loss, list(self.weights.values()))
        with torch.no_grad():
            self._apply_gradients(dict(zip(self.weights, gradients, strict=True)), learning_rate)

    def _apply_gradients(self, gradients: dict[str, Tensor], learning_rate: float) -> None:
        state, average = self.state, self.state["usual"]
        gradients = {name: x.nan_to_num(0, 0, 0) * state[f"unit.{name}"] for name, x in gradients.items()}
        norm = torch.stack([gradient.norm() for gradient in gradients.values()]).norm() + 1e-20
        average.copy_(torch.where(average > 0, average.lerp(norm.minimum(2 * average), 0.02), norm))
        clip_factor = (MAX_NORM_RATIO * average / norm).clamp(max=1)
        for name, weight in self.weights.items():
            gradient = gradients[name] * clip_factor
            first_moment = state[f"mean.{name}"].lerp_(gradient, 1 - MOMENTUM)
            if weight.dim() == 4:
                direction = _orthogonalize_kernel(gradient.lerp(first_moment, MOMENTUM))
            else:
                second_moment = state[f"square.{name}"].lerp_(gradient.square(), 1 - ADAM_BETA2)
                direction = first_moment / (second_moment.sqrt() + 1e-12)
            weight.sub_(learning_rate * direction * state[f"unit.{name}"])
            if name.startswith(NON_POSITIVE_BIAS_PREFIXES) and name.endswith(".bias"):
                weight.clamp_(max=0)
