"""Infer a curve under a VAE that has learned a Gaussian process, and time NUTS on the process."""

import sys
import time
from functools import partial
from pathlib import Path

import arviz
import matplotlib.pyplot as plt
import torch
from pyro.infer import MCMC, NUTS

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import probgen
from inference import options
from models import gaussian_process as process


def speed(name: str, idata, seconds: float) -> float:
    """Print and return the effective draws per second of the curve's worst point."""
    ess = float(arviz.ess(idata, var_names=["curve"])["curve"].min())
    print(f"{name}: {ess:.0f} effective draws in {seconds:.1f} s")
    return ess / seconds


def main() -> None:
    parser = options.parser(__doc__, "process.png", steps=15_000)
    parser.add_argument("--curves", type=int, default=60_000, help="to learn the prior from")
    parser.add_argument("--nuts", type=int, default=0, help="its draws, after as many to warm up")
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    curves, log_lengths = process.simulate(args.curves // 100, 100)
    # The curves have no noise. A learned scale would shrink until the KL term hardly counted.
    vae = probgen.VAE.from_data(curves, log_lengths, latent_dim=16, width=128, scale=0.3)
    print(probgen.fit(vae, curves, log_lengths, steps=args.steps))

    truth, places = process.simulate(1, 1)[0][0], torch.randperm(len(process.GRID))[:20]
    y = truth[places] + process.NOISE * torch.randn(len(places))
    start, prior = time.perf_counter(), partial(vae.prior, mean=True)
    idata = probgen.posterior(process.model, prior, places, y, **options.for_posterior(args))
    ours = speed("posterior, with the VAE", idata, time.perf_counter() - start)
    draws = torch.tensor(idata.posterior["curve"].values).flatten(0, 1)
    mean, spread = process.exact_posterior(places, y)
    gaps, ratios = (draws.mean(0) - mean).abs() / spread, draws.std(0) / spread
    print(
        f"means differ from the exact ones by {gaps.mean():.2f} posterior sd on average and "
        f"{gaps.max():.2f} at most; sd ratios from {ratios.min():.2f} to {ratios.max():.2f}"
    )
    if args.nuts:
        start, mcmc = (
            time.perf_counter(),
            MCMC(NUTS(process.model), args.nuts, disable_progbar=True),
        )
        mcmc.run(process.exact_prior, places, y)
        seconds = time.perf_counter() - start
        theirs = probgen.to_arviz(process.model, mcmc, process.exact_prior, places, y)
        print(f"{ours / speed('NUTS, with the process', theirs, seconds):.0f} times as fast")

    figure, ax = plt.subplots(figsize=(8, 3.6), layout="constrained")
    edges = torch.stack([mean - 1.645 * spread, mean + 1.645 * spread], 1)
    ax.plot(process.GRID, edges, "C1:", label=["exact mean ± 1.645 sd", "_"])
    ax.plot(process.GRID[places], y, "o", color="C3")
    probgen.plot.bands(idata, "curve", at=process.GRID, truth=truth, ax=ax).set(xlabel="place")
    figure.savefig(args.out, dpi=90)


if __name__ == "__main__":
    main()
