"""A `UNet2DModel` of the diffusers library, as a probgen network."""

from typing import Any

import torch
from torch import Tensor, nn


def import_diffusers() -> Any:
    try:
        import diffusers
    except ImportError:
        raise ValueError(
            'This model needs diffusers. Install it with: pip install "probgen[diffusers]"'
        ) from None
    return diffusers


class DiffusersUNet(nn.Module):
    """Counts steps from 1, and splits off a learned variance."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.unet = import_diffusers().UNet2DModel.from_config(config)
        self.pair = config["out_channels"] == 2 * config["in_channels"]

    def forward(self, x_t: Tensor, t: Tensor, context: Tensor | None = None) -> Any:
        labels = None if context is None else context.argmax(-1)
        # A tenth quicker with channels last.
        x_t = x_t.contiguous(memory_format=torch.channels_last)
        output = self.unet(x_t, t - 1, labels).sample.contiguous()
        return output.chunk(2, 1) if self.pair else output
