"""`posterior` and azula's guidance methods, on mixture priors whose posterior is exact.

Quality is the sliced Wasserstein distance to exact draws, over that of other exact draws.
"""

import argparse
import math
import time
from typing import NamedTuple

import pyro
import pyro.distributions as dist
import torch
from sampler_speed import distance

import probgen
from probgen.testing import GaussianMixture

DRAWS = 4000
# Dimensions, parts, observations, the spread within a part, and the noise's.
CASES = [(6, 15, 2, 0.3, 0.1), (8, 25, 1, 0.1, 0.05), (20, 20, 4, 0.4, 0.3), (80, 25, 2, 0.1, 0.2)]


class Problem(NamedTuple):
    """Round parts, and y = A x + noise."""

    weights: torch.Tensor
    means: torch.Tensor
    spread: float
    A: torch.Tensor
    noise: float
    y: torch.Tensor

    def denoised(self, x_t, signal, noise):
        variance = (signal * self.spread) ** 2 + noise**2
        logits = signal * x_t @ self.means.T - signal**2 * self.means.square().sum(1) / 2
        centre = (logits / variance + self.weights.log()).softmax(-1) @ self.means
        return (noise**2 * centre + signal * self.spread**2 * x_t) / variance

    def exact(self):
        """Return the posterior and the log evidence."""
        A, means, y = self.A.double(), self.means.double(), self.y.double()
        covariance = self.spread**2 * A @ A.T + self.noise**2 * torch.eye(len(A))
        logits = dist.MultivariateNormal(means @ A.T, covariance).log_prob(y) + self.weights.log()
        gain = self.spread**2 * A.T @ covariance.inverse()
        within = self.spread**2 * (torch.eye(A.shape[1]) - gain @ A).expand(len(means), -1, -1)
        found = GaussianMixture(
            logits.softmax(0) + 1e-300, means + (y - means @ A.T) @ gain.T, within
        )
        return found, float(logits.logsumexp(0))


def problem(dim, parts, observations, spread, noise):
    weights, means = (0.5 + torch.rand(parts)), torch.randn(parts, dim) * (1 - spread**2) ** 0.5
    A = torch.randn(observations, dim) / dim**0.5
    y = A @ (means[0] + spread * torch.randn(dim)) + noise * torch.randn(observations)
    return Problem(weights / weights.sum(), means, spread, A, noise, y)


def ours(p, seed):
    schedule = probgen.Schedule.cosine()

    def network(x_t, t):
        abar = schedule.alpha_bar(t[:1]).to(x_t)
        return p.denoised(x_t, abar.sqrt(), (1 - abar).sqrt())

    prior = probgen.DDPM((p.A.shape[1],), schedule, network=network, prediction="data")

    def model(y):
        pyro.sample("y", dist.Normal(p.A @ prior.prior("x"), p.noise).to_event(1), obs=y)

    found = probgen.posterior(model, p.y, draws=DRAWS // 4, seed=seed, progress=False).posterior
    return torch.tensor(found["x"].values).flatten(0, 1), found.attrs


def peers(p):
    """Return each method's settings, as functions from a number of steps or particles to draws."""
    from azula import denoise, noise, sample
    from azula.guidance import dps, mmps, tds
    from azula.linalg.covariance import IsotropicCovariance

    class Exact(denoise.Denoiser):
        schedule = noise.VPSchedule()

        def forward(self, x_t, t):
            return denoise.DiracPosterior(p.denoised(x_t, *self.schedule(t)))

    def observe(x):
        return x @ p.A.T

    def run(sampler, n=DRAWS):
        return sampler(sampler.init((n, p.A.shape[1])))

    def by_dps(zeta, effort):
        # Its step is normalised over the whole batch, so this restores that of a single row.
        zeta *= math.sqrt(DRAWS) / effort
        return run(dps.DPSSampler(Exact(), p.y, observe, zeta, steps=64 * effort, silent=True))

    def by_mmps(effort):
        covariance = IsotropicCovariance(torch.tensor(p.noise**2))
        guided = mmps.MMPSDenoiser(Exact(), p.y, observe, covariance, iterations=len(p.y))
        return run(sample.DDPMSampler(guided, steps=64 * effort, silent=True))

    def by_tds(steps, effort):
        def twist(x, ratio):
            variance = p.noise**2 + ratio**2 / (1 + ratio**2) * p.A.square().sum(1)
            return -((p.y - observe(x)) ** 2 / variance + variance.log()) / 2

        x = run(tds.TDSSampler(Exact(), twist, steps=steps, silent=True), DRAWS * effort)
        return x[:DRAWS]

    return {
        "DPS": [lambda effort, z=z: by_dps(z, effort) for z in (0.03, 0.1, 0.3)],
        "MMPS": [by_mmps],
        "TDS": [lambda effort, steps=steps: by_tds(steps, effort) for steps in (64, 256)],
    }


def timed(function, *args):
    start = time.process_time()
    return function(*args), time.process_time() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", action="store_true", help="also run azula's methods")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cases", type=int, nargs="*", default=range(len(CASES)))
    args = parser.parse_args()
    for case in args.cases:
        torch.manual_seed(100 * args.seed + case)
        p = problem(*CASES[case])
        exact, evidence = p.exact()
        targets = [exact.sample(DRAWS) for _ in range(10)]

        def score(x, targets=targets):
            return sum(distance(x.nan_to_num(0, 0, 0), target) for target in targets)

        floor = sum(score(exact.sample(DRAWS)) for _ in range(10)) / 10
        (x, attrs), seconds = timed(ours, p, args.seed)
        print(
            f"{CASES[case]}: distance {score(x) / floor:.2f}, evidence off by "
            f"{attrs['log_evidence'] - evidence:.3f} ± {attrs['log_evidence_stderr']:.3f}, "
            f"ESS {attrs['ess']:.0f} by {attrs['inference_method']}, {seconds:.0f} CPU s",
            flush=True,
        )
        for name, settings in peers(p).items() if args.peers else ():
            # The best setting at the least effort is then given the whole time.
            pilots = [(*timed(draw, 1), draw) for draw in settings]
            pilot, unit, draw = min(pilots, key=lambda found: score(found[0]))
            best = min(score(pilot), score(draw(max(1, round(seconds / unit)))))
            print(f"  {name}: {best / floor:.2f}", flush=True)


if __name__ == "__main__":
    main()
