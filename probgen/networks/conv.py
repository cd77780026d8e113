"""Small convolutional networks, for images of shape (C, H, W) and any size."""

import math
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, silu

from probgen.networks.mlp import join, zeroed
from probgen.networks.steps import StepFeatures

Stage = tuple[int, int, int]


def stages(shape: tuple[int, ...], width: int) -> list[Stage]:
    """Return (channels, height, width) at each resolution, halving to at most 7 pixels a side."""
    channels, rows, cols = shape
    if channels > 4 and cols in (1, 3, 4):
        raise ValueError(
            f"Images of shape {shape} seem to have their channels last. Put them first, as "
            "(N, C, H, W): numpy.moveaxis(images, -1, 1)."
        )
    shapes = [(width, rows, cols)]
    while max(rows, cols) > 7:
        rows, cols = (rows + 1) // 2, (cols + 1) // 2
        shapes.append((2 * width, rows, cols))
    return shapes


def conv(inputs: int, outputs: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, stride, padding=1)


class Block(nn.Module):
    """A residual pair of convolutions, with FiLM conditioning on an embedding, if any."""

    def __init__(self, channels: int, embedding: int = 0) -> None:
        super().__init__()
        self.inner = conv(channels, channels)
        self.outer = zeroed(conv(channels, channels))
        self.film = nn.Linear(embedding, 2 * channels) if embedding else None

    def forward(self, h: Tensor, embedding: Tensor | None = None) -> Tensor:
        a = self.inner(silu(h))
        if self.film is not None:
            scale, shift = self.film(embedding)[..., None, None].chunk(2, 1)
            a = torch.addcmul(shift, a, 1 + scale)
        return h + self.outer(silu(a))


class Level(nn.Module):
    """A change from one stage to the next, down or up, and then `depth` blocks."""

    def __init__(self, source: Stage, target: Stage, depth: int, embedding: int = 0) -> None:
        super().__init__()
        self.size = target[1:]
        self.grows = source[1:] < self.size
        # Going up, the channels change first, where there are four times fewer pixels.
        self.change = conv(source[0], target[0], stride=2 if source[1:] > self.size else 1)
        self.blocks = nn.ModuleList(Block(target[0], embedding) for _ in range(depth))

    def forward(
        self, h: Tensor, embedding: Tensor | None = None, skip: Tensor | None = None
    ) -> Tensor:
        # A fifth quicker with channels last, and the layout carries through the blocks.
        h = self.change(h).contiguous(memory_format=torch.channels_last)
        if self.grows:
            h = interpolate(h, self.size)
        if skip is not None:
            h = h + skip
        for block in self.blocks:
            h = block(h, embedding)
        return h


def levels(path: list[Stage], depth: int, embedding: int = 0) -> nn.ModuleList:
    return nn.ModuleList(Level(a, b, depth, embedding) for a, b in pairwise(path))


class ConvEncoder(nn.Module):
    """Maps an image to the mean and log-variance of its latents."""

    def __init__(self, shape: Stage, latents: int, context: int, width: int, depth: int) -> None:
        super().__init__()
        path = stages(shape, width)
        self.down = nn.Sequential(*levels([shape, *path], depth))
        self.head = nn.Linear(math.prod(path[-1]) + context, 2 * latents)

    def forward(self, x: Tensor, context: Tensor | None = None) -> tuple[Tensor, ...]:
        return self.head(join(silu(self.down(x)).flatten(1), context)).chunk(2, -1)


class ConvDecoder(nn.Module):
    """Maps a latent to an image's mean or logits."""

    def __init__(self, shape: Stage, latents: int, context: int, width: int, depth: int) -> None:
        super().__init__()
        path = stages(shape, width)[::-1]
        self.start = path[0]
        self.stem = nn.Linear(latents + context, math.prod(self.start))
        self.up = nn.Sequential(Block(self.start[0]), *levels(path, depth))
        self.last = conv(width, shape[0])

    def forward(self, z: Tensor, context: Tensor | None = None) -> Tensor:
        return self.last(self.up(self.stem(join(z, context)).view(-1, *self.start)))


class UNet(nn.Module):
    """A U-Net with the inputs and outputs of `MLPDenoiser`. Its initial output is zero."""

    def __init__(
        self, shape: Stage, timesteps: int, context: int, width: int, depth: int, pair: bool
    ) -> None:
        super().__init__()
        path, embedding = stages(shape, width), 2 * width
        self.steps = StepFeatures(timesteps)
        self.embed = nn.Linear(self.steps.width + context, embedding)
        self.down = levels([shape, *path], depth, embedding)
        # A learned positional embedding, since convolutions are translation-equivariant.
        self.position = nn.Parameter(torch.zeros(path[0]))
        self.up = levels(path[::-1], depth, embedding)
        self.last, self.pair = zeroed(conv(width, shape[0] * (1 + pair))), pair

    def forward(self, x_t: Tensor, t: Tensor, context: Tensor | None = None) -> Any:
        embedding = silu(self.embed(join(self.steps(t), context)))
        h, skips = x_t, list[Tensor]()
        for level in self.down:
            h = level(h, embedding, None if skips else self.position)
            skips.append(h)
        for level, skip in zip(self.up, skips[-2::-1], strict=True):
            h = level(h, embedding, skip)
        return self.last(h).chunk(2, 1) if self.pair else self.last(h)
