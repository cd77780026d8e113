"""The default sampler against diffusers', all on the exact denoiser of a Gaussian mixture.

Quality is the sliced Wasserstein distance to exact draws, over that of other exact draws.
"""

import argparse
import time

import diffusers
import numpy as np
import torch

import probgen
from probgen.testing import GaussianMixture

SCHEDULE = probgen.Schedule.linear(1000)  # diffusers' default.
CALLS = (8, 12, 16, 24, 32, 48)
# DPM-Solver++ gets whichever of these is best in each case.
SETTINGS = [
    {"solver_order": order, **spacing}
    for order in (2, 3)
    for spacing in ({}, {"use_karras_sigmas": True}, {"use_lu_lambdas": True})
]


def mixture(dim, parts, seed):
    rng = np.random.default_rng(seed)
    root = rng.normal(size=(parts, dim, dim)) * 0.3 / dim**0.5
    covariances = root @ root.transpose(0, 2, 1) + 0.01 * np.eye(dim)
    return GaussianMixture(rng.uniform(0.5, 2, parts), rng.normal(size=(parts, dim)), covariances)


def distance(a, b):
    directions = torch.randn(a.shape[1], 128, generator=torch.Generator().manual_seed(0))
    directions /= directions.norm(dim=0)
    a, b = ((x.float() @ directions).sort(0).values for x in (a, b))
    return float((a - b).square().mean().sqrt())


def their_draws(network, scheduler, calls, shape):
    scheduler.set_timesteps(calls)
    x, log_abar = torch.randn(shape), SCHEDULE.log_alpha_bar(torch.arange(1001)).numpy()
    for i, index in enumerate(scheduler.timesteps):
        t = int(index) + 1
        if hasattr(scheduler, "sigmas"):  # Give the denoiser the solver's own level of noise.
            t = np.interp(np.log1p(float(scheduler.sigmas[i]) ** 2), -log_abar, np.arange(1001))
        x = scheduler.step(network(x, torch.full((len(x),), float(t))), index, x).prev_sample
    return x


def timed(draw):
    start = time.perf_counter()
    return draw(), time.perf_counter() - start


def run(exact, n, repeats):
    model, shape = exact.ddpm(SCHEDULE).float(), (n, exact.dim)
    targets = [exact.sample(n, seed=100 + i) for i in range(repeats)]

    def score(draw):
        found = []
        for i, target in enumerate(targets):
            torch.manual_seed(i)
            found.append(distance(draw(), target))
        return np.mean(found)

    floor = score(lambda: exact.sample(n))
    ours = {
        calls: score(lambda calls=calls: model.sample(n, steps=calls)) / floor for calls in CALLS
    }
    solvers = [diffusers.DPMSolverMultistepScheduler(**settings) for settings in SETTINGS]
    theirs = {
        calls: min(
            score(lambda s=s, k=calls: their_draws(model.network, s, k, shape)) for s in solvers
        )
        / floor
        for calls in CALLS
    }
    loop = diffusers.DDPMScheduler(clip_sample=False)
    _, slow = timed(lambda: their_draws(model.network, loop, 1000, shape))
    quick = np.median([timed(lambda: model.sample(n))[1] for _ in range(5)])
    print(f"{exact.dim} dimensions, {len(exact.weights)} parts: {slow / quick:.1f} times the loop")
    for name, row in (
        ("calls", CALLS),
        ("probgen", ours.values()),
        ("DPM-Solver++", theirs.values()),
    ):
        print(f"  {name:14}" + "".join(f"{round(value, 2):8}" for value in row), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000)
    parser.add_argument("--repeats", type=int, default=4)
    args = parser.parse_args()
    for seed, (dim, parts) in enumerate([(2, 8), (10, 8)]):
        run(mixture(dim, parts, seed), args.rows, args.repeats)


if __name__ == "__main__":
    main()
