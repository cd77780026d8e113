"""Default models of Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017).

"vae" and "hvae" train on images that are binarised anew in every batch, and report the test
log-likelihood from 5000 importance samples. "ddpm" reports its bound on the grey levels.
"""

import argparse
import gzip
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch

import probgen


def images(folder, part):
    with gzip.open(Path(folder) / f"{part}-images-idx3-ubyte.gz") as file:
        return torch.tensor(np.frombuffer(file.read(), np.uint8, offset=16)).view(-1, 1, 28, 28)


def mean(values):
    return f"{values.mean():.3f} ± {values.std() / len(values) ** 0.5:.3f}"


def report_vae(model, test, rows):
    test = (test / 255).bernoulli(generator=torch.Generator().manual_seed(0))
    bound = model.elbo(test, samples=8, seed=0).value
    print(f"Bound: {mean(bound)} nats", flush=True)
    estimate = model.log_likelihood(test[:rows], samples=5000, refine=False, seed=0)
    # An image's gap varies far less than its likelihood, so a few images pin the mean down.
    gap = estimate.value - bound[:rows]
    print(f"Log-likelihood: {mean(bound.mean() + gap)} nats, by the gap of {rows} images")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="holds the four idx files")
    parser.add_argument("model", choices=["vae", "hvae", "ddpm"])
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--rows", type=int, default=200, help="test images to score in full")
    parser.add_argument("--out", type=Path, default=Path("output"))
    args = parser.parse_args()
    train, test = images(args.folder, "train"), images(args.folder, "t10k")
    options = {"max_seconds": 60 * args.minutes, "seed": 0}

    if args.model == "ddpm":
        model = probgen.DDPM.from_data(train, likelihood="discretized", seed=0)
        print(probgen.fit(model, train, **options))
    else:
        family = probgen.VAE if args.model == "vae" else probgen.HierarchicalVAE
        model = family.from_data(train, likelihood="bernoulli", seed=0)
        print(probgen.fit(model, train / 255, transform=torch.bernoulli, **options))
    args.out.mkdir(exist_ok=True)
    model.save(args.out / f"fashion-{args.model}.safetensors")

    grid = model.sample(32, mean=args.model != "ddpm", seed=0).view(4, 8, 28, 28)
    picture = grid.permute(0, 2, 1, 3).reshape(112, 224).cpu().numpy()
    plt.imsave(
        args.out / f"fashion-{args.model}.png", np.kron(picture, np.ones((3, 3))), cmap="gray"
    )
    if args.model == "ddpm":
        bits = model.log_likelihood(test[: args.rows], seed=0).bits_per_dim
        print(f"Bound: {mean(bits)} bits per dimension, on {args.rows} images")
    else:
        report_vae(model, test, args.rows)


if __name__ == "__main__":
    main()
