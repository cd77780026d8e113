"""google/ddpm-cifar10-32 through `from_diffusers`: one reverse step, the bound, and its refit.

The images are eight 32 x 32 tiles of scikit-learn's two sample photographs.
"""

import argparse

import diffusers
import numpy as np
import torch
from sklearn.datasets import load_sample_images

import probgen
from probgen.tasks.multistep import COARSE_NOISE

NAME = "google/ddpm-cifar10-32"


def tiles():
    photos = np.stack(load_sample_images().images)[:, 64:320, 192:448]
    small = photos.reshape(2, 64, 4, 64, 4, 3).mean((2, 4)).round()
    return small.reshape(2, 2, 32, 2, 32, 3).transpose(0, 1, 3, 5, 2, 4).reshape(8, 3, 32, 32)


def step_gap(model, t):
    """Return the largest difference from diffusers' step, given the same noise."""
    scheduler, x_t = diffusers.DDPMScheduler.from_pretrained(NAME), torch.randn(1, 3, 32, 32)
    with torch.no_grad():
        p = model.reverse(x_t, t)
        output = diffusers.UNet2DModel.from_pretrained(NAME)(x_t, t - 1).sample
    theirs = scheduler.step(output, t - 1, x_t, torch.Generator().manual_seed(0)).prev_sample
    noise = torch.randn(x_t.shape, generator=torch.Generator().manual_seed(0))
    return ((p.mean.cpu() + p.stddev.cpu() * noise) - theirs).abs().max()


def coarse_change(model, x):
    """Return the change in the bound's bits per dimension, on the same steps and noise."""
    exact, forward = model.elbo(x, samples=100, seed=0), model.network.forward

    def coarse(x_t, t):
        with torch.autocast(x_t.device.type, torch.bfloat16):
            output = forward(x_t, t).float()
        if (fine := (1 - model.schedule.alpha_bar(t)).sqrt() <= COARSE_NOISE).any():
            output[fine] = forward(x_t[fine], t[fine])
        return output

    model.network.forward = coarse
    change = model.elbo(x, samples=100, seed=0).bits_per_dim - exact.bits_per_dim
    del model.network.forward
    return change.mean()


def bits(estimate, rows=slice(None)):
    values, errors = estimate.bits_per_dim[rows], estimate.stderr[rows] / estimate.dim / np.log(2)
    return f"{values.mean():.3f} ± {errors.norm() / len(errors):.3f} bits per dimension"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    model, x = probgen.from_diffusers(NAME).to(parser.parse_args().device), tiles()
    print(
        f"Largest gap from diffusers' step: {max(step_gap(model, t) for t in (2, 500, 1000)):.1e}"
    )

    calls = []
    model.network.register_forward_hook(lambda _, inputs, __: calls.append(len(inputs[0])))
    bound = model.log_likelihood(x, seed=0)
    print(f"Bound: {bits(bound)}, from {sum(calls) // len(x)} calls an image", flush=True)
    print(f"With bfloat16 as `sample` uses it, it moves by {coarse_change(model, x[::2]):.4f}")
    model.refit_variances(x[0::2], seed=0)
    refitted = model.log_likelihood(x[1::2], seed=0)
    print(f"Four images: {bits(bound, slice(1, None, 2))}")
    print(f"The same, with variances refitted on the other four: {bits(refitted)}")


if __name__ == "__main__":
    main()
