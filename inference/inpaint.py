"""Inpaint photographs with a CIFAR-10 checkpoint. Two cores take about three minutes."""

import argparse

import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_sample_images

import probgen


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", default="google/ddpm-cifar10-32")
    parser.add_argument("--out", default="inpainting.png")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    model = probgen.from_diffusers(args.checkpoint).to(args.device)
    photos = torch.stack([torch.tensor(photo) for photo in load_sample_images().images])
    squares = photos[:, :416, 112:528].permute(0, 3, 1, 2).float()
    images = torch.nn.functional.adaptive_avg_pool2d(squares, model.shape[1:]).round()
    holed, (height, width) = images.clone(), model.shape[1:]
    holed[0, :, height // 2 :] = holed[1, :, :, width // 2 :] = torch.nan
    drawn = model.impute(holed, draws=2, seed=0).cpu()

    figure, grid = plt.subplots(2, 4, figsize=(6, 3.3), layout="constrained")
    columns = {
        "photograph": images,
        "given": holed.nan_to_num(128),
        "draw 1": drawn[0],
        "draw 2": drawn[1],
    }
    for panels, (title, rows) in zip(grid.T, columns.items(), strict=True):
        panels[0].set_title(title)
        for ax, image in zip(panels, rows, strict=True):
            ax.imshow(image.permute(1, 2, 0) / 255)
            ax.set_axis_off()
    figure.savefig(args.out, dpi=90)


if __name__ == "__main__":
    main()
