"""Which built-in network a model gets, and how large."""

import math
from typing import Any, NamedTuple

from torch import nn

from probgen.checks import check_int
from probgen.networks.conv import ConvDecoder, ConvEncoder, UNet
from probgen.networks.mlp import MLPDecoder, MLPDenoiser, MLPGaussian


class Size(NamedTuple):
    """Hidden units (channels, for images), and residual blocks (per resolution, for images)."""

    width: int
    depth: int


def size(
    shape: tuple[int, ...],
    width: int | None,
    depth: int | None,
    *,
    diffusion: bool,
    carried: int = 0,
) -> Size:
    """Fill in whichever of width and depth the user left open.

    Args:
        carried: How many numbers a VAE's hidden layers must be able to pass on whole.
    """
    if len(shape) == 3:
        default = Size(32 if diffusion else 16, 1)
    else:
        cells = math.prod(shape)
        # A denoiser must carry every cell through its hidden layers; a VAE compresses them.
        units = max(128, 2 * cells) if diffusion else max(64, min(2 * cells, 384))
        default = Size(
            min(32 * math.ceil(max(units, 1.25 * carried) / 32), 2048), 3 if diffusion else 1
        )
    return Size(
        default.width if width is None else check_int("width", width),
        default.depth if depth is None else check_int("depth", depth),
    )


def encoder(shape: Any, latents: int, context: int, size: Size) -> nn.Module:
    if len(shape) == 3:
        return ConvEncoder(shape, latents, context, *size)
    return MLPGaussian(math.prod(shape), latents, context, *size)


def decoder(shape: Any, latents: int, context: int, size: Size) -> nn.Module:
    return (ConvDecoder if len(shape) == 3 else MLPDecoder)(shape, latents, context, *size)


def level_prior(above: int, latents: int, context: int) -> nn.Module:
    return MLPGaussian(above, latents, context, max(64, 4 * latents), 1)


def denoiser(shape: Any, timesteps: int, context: int, size: Size, pair: bool) -> nn.Module:
    return (UNet if len(shape) == 3 else MLPDenoiser)(shape, timesteps, context, *size, pair)


def latent_dim(shape: tuple[int, ...]) -> int:
    """Return an ample latent size: those that a VAE does not need collapse to the prior."""
    return min(max(math.prod(shape), 2), 32)
