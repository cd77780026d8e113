"""Fit a VAE and a diffusion model to handwritten digits, score them, and draw a picture."""

import argparse
import math
import sys
from itertools import pairwise
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import probgen
from models import digits

COLUMNS = 12
# Most of a digit's detail is lost early in the chain, so the frames crowd there.
FRAMES = [0, 30, 60, 100, 150, 200, 270, 350, 450, 600, 800, 1000]


def forward_chain(ddpm: probgen.DDPM, images: Tensor) -> Tensor:
    """Return one noising path of each image, at the frames: (images, frames, 1, 8, 8)."""
    half = (digits.LEVELS - 1) / 2
    states = [images / half - 1]  # The chain sees the levels spread over [-1, 1].
    for s, t in pairwise(FRAMES):
        states.append(ddpm.schedule.transition(states[-1], s, t).sample())
    return (torch.stack(states, 1) + 1) * half


def draw(panels: dict[str, tuple[Tensor, list[int] | None]], path: Path) -> None:
    """Draw each panel's grid of images, with the steps, if any, under its columns."""
    figure = Figure(figsize=(11, 4.6), layout="constrained")
    axes = figure.subplots(2, 2, height_ratios=[len(grid) for grid, _ in panels.values()][::2])
    for ax, (title, (grid, steps)) in zip(axes.flat, panels.items(), strict=True):
        tiles = torch.nn.functional.pad(grid[:, :, 0], (1, 1, 1, 1))
        sheet = tiles.transpose(1, 2).flatten(2).flatten(0, 1)
        ax.imshow(sheet.numpy(), "gray_r", vmin=0, vmax=digits.LEVELS - 1)
        ax.set_title(title, loc="left", fontsize=11)
        ax.set_xticks([10 * i + 4.5 for i in range(len(steps or []))], steps or [], fontsize=8)
        ax.set_yticks([])
        ax.tick_params(length=0)
        ax.spines[:].set_visible(False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("output/demo.png"))
    parser.add_argument("--steps", type=int, default=5000, help="for the DDPM; the VAE gets half")
    args = parser.parse_args()
    torch.manual_seed(0)
    train, test = digits.load()

    options = {"likelihood": "discretized", "levels": digits.LEVELS}
    vae = probgen.VAE.from_data(train.images, **options)
    ddpm = probgen.DDPM.from_data(train.images, **options)
    bits = {}
    for name, model, steps in (("VAE", vae, (args.steps + 1) // 2), ("DDPM", ddpm, args.steps)):
        print(f"Training the {name}", flush=True)
        probgen.fit(model, train.images, steps=steps, max_seconds=75)
        bits[name] = model.elbo(test.images, samples=128).bits_per_dim

    print(f"\nBound on {len(test.images)} held-out digits, in bits per dimension (lower is better)")
    for name, values in bits.items():
        print(f"  {name:14}{values.mean():.3f} ± {values.std() / len(values) ** 0.5:.3f}")
    print(f"  {'uniform noise':14}{math.log2(digits.LEVELS):.3f}")

    paths = ddpm.sample(3 + 5 * COLUMNS, trajectory=True)  # From x_T down to x_0.
    backwards = FRAMES[::-1]
    reverse = paths[[FRAMES[-1] - t for t in backwards], :3].transpose(0, 1)
    grid = (5, COLUMNS, *digits.SHAPE)
    panels = {
        "Forward chain: real digits, by step": (forward_chain(ddpm, test.images[:3]), FRAMES),
        "Reverse chain: new digits, by step": (reverse, backwards),
        "VAE samples": (vae.sample(5 * COLUMNS).view(grid), None),
        "DDPM samples": (paths[-1, 3:].view(grid), None),
    }
    draw(panels, args.out)
    print(f"\nWrote {args.out}")


if __name__ == "__main__":
    main()
