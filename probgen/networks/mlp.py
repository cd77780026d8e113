"""Residual MLPs, for rows that are not images."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from probgen.networks.steps import StepFeatures


def join(x: Tensor, context: Tensor | None) -> Tensor:
    """Append the context, if there is one, to flat rows."""
    return x if context is None else torch.cat([x, context], -1)


def zeroed(layer: nn.Module) -> nn.Module:
    """Zero-initialise a layer."""
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


class ResidualMLP(nn.Module):
    """A linear map, `depth` residual blocks and another linear map.

    There is no normalisation or saturation, so far from the data the output grows linearly, as the
    optimal one does. The input concatenates groups of these sizes, such as x and a context.
    """

    def __init__(self, inputs: Sequence[int], outputs: int, width: int, depth: int) -> None:
        super().__init__()
        self.first = nn.Linear(sum(inputs), width)
        self.inner = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))
        self.outer = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))
        self.last = nn.Linear(width, outputs)
        # He initialisation, with equal variance from each group, however narrow. torch's default is
        # so small that the network starts out linear, and sits for thousands of steps on the best
        # Gaussian.
        with torch.no_grad():
            groups = self.first.weight.split([size for size in inputs if size], 1)
            for weight in groups:
                weight.normal_(0, math.sqrt(2 / (len(groups) * weight.shape[1])))
            self.first.bias.normal_(0, 0.5)
            for weight in self.inner.parameters():
                weight.normal_(0, math.sqrt(2 / width))
            self.last.weight.mul_(0.1)

    def forward(self, x: Tensor, gates: Tensor | None = None) -> Tensor:
        """Map (N, inputs) to (N, outputs). Gates, (N, depth, width), scale the blocks' units."""
        h = self.first(x)
        scales = [None] * len(self.inner) if gates is None else gates.unbind(1)
        for inner, outer, scale in zip(self.inner, self.outer, scales, strict=True):
            a = inner(silu(h))
            h = h + outer(silu(a if scale is None else a * scale))
        return self.last(h)

    @torch.no_grad()
    def become_linear(self, matrix: Tensor, shift: Tensor) -> None:
        """Set the weights to give x @ matrix + shift, as the width allows, and stay trainable."""
        zeroed(self.outer)
        width, inputs = self.first.weight.shape
        if width < 1.25 * inputs:  # Too narrow for every direction, so it gets the matrix's first.
            axes = torch.linalg.svd(matrix).U.T[:width]
            self.first.weight[: len(axes)] = math.sqrt(2) * axes
        first, bias = (v.to(matrix) for v in (self.first.weight, self.first.bias))
        last = torch.linalg.pinv(first.T) @ matrix
        self.last.weight.copy_(last.T)
        self.last.bias.copy_(shift - bias @ last)


class MLPGaussian(nn.Module):
    """Maps rows to the mean and log-variance of a latent: an encoder, or a level's prior."""

    def __init__(self, inputs: int, latents: int, context: int, width: int, depth: int) -> None:
        super().__init__()
        self.mlp = ResidualMLP((inputs, context), 2 * latents, width, depth)

    def forward(self, x: Tensor, context: Tensor | None = None) -> tuple[Tensor, ...]:
        return self.mlp(join(x.flatten(1), context)).chunk(2, -1)


class MLPDecoder(nn.Module):
    """Maps a latent to a row's mean or logits."""

    def __init__(
        self, shape: tuple[int, ...], latents: int, context: int, width: int, depth: int
    ) -> None:
        super().__init__()
        self.shape = shape
        self.mlp = ResidualMLP((latents, context), math.prod(shape), width, depth)

    def forward(self, z: Tensor, context: Tensor | None = None) -> Tensor:
        return self.mlp(join(z, context)).view(-1, *self.shape)


class MLPDenoiser(nn.Module):
    """Maps (x_t, t) to a diffusion's prediction, or to a pair of that and a learned variance.

    Its initial output is zero: as a velocity, the exact denoiser of standard normal data.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        timesteps: int,
        context: int,
        width: int,
        depth: int,
        pair: bool,
    ) -> None:
        super().__init__()
        cells = math.prod(shape)
        self.gate_shape, self.pair = (depth, width), pair
        self.steps = StepFeatures(timesteps)
        self.gates = nn.Linear(self.steps.width, depth * width)
        nn.init.ones_(self.gates.bias)
        self.mlp = ResidualMLP((cells, self.steps.width, context), cells * (1 + pair), width, depth)
        zeroed(self.mlp.last)

    def forward(self, x_t: Tensor, t: Tensor, context: Tensor | None = None) -> Any:
        steps = self.steps(t)
        inputs = join(torch.cat([x_t.flatten(1), steps], -1), context)
        output = self.mlp(inputs, self.gates(steps).view(-1, *self.gate_shape))
        output = output.view(len(x_t), -1, *x_t.shape[2:])
        return output.chunk(2, 1) if self.pair else output
