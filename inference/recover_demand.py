"""Recover held-out days of electricity demand from five readings, under two priors."""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import probgen
from inference import options
from models import demand


def main() -> None:
    parser = options.parser(__doc__, "demand.png")
    parser.add_argument("--data", help="a CSV file with a day in each row; simulated by default")
    parser.add_argument("--days", type=int, default=5, help="how many held-out days to recover")
    parser.add_argument("--model", default="VAE", choices=["DDPM", "VAE", "HierarchicalVAE"])
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    train, test = demand.load(args.data)
    learned = getattr(probgen, args.model).from_data(train)
    probgen.fit(learned, train, steps=args.steps)

    priors = {args.model: learned.prior, "Gaussian": demand.gaussian_prior(train)}
    figure, panels = plt.subplots(1, 2, figsize=(10, 3.6), sharey=True, layout="constrained")
    scores: dict[str, list] = {name: [] for name in priors}
    for i, day in enumerate(test[torch.randperm(len(test))[: args.days]]):
        slots = torch.randperm(demand.SLOTS)[:5]
        readings = day[slots] + demand.BIAS * torch.randn(()) + demand.NOISE * torch.randn(5)
        for ax, (name, prior) in zip(panels, priors.items(), strict=True):
            found = probgen.posterior(
                demand.model, prior, slots, readings, **options.for_posterior(args)
            )
            draws = found.posterior["demand"].values.reshape(-1, demand.SLOTS)
            low, high = np.quantile(draws, [0.05, 0.95], 0)
            truth = day.numpy()
            error, covered = np.abs(np.median(draws, 0) - truth), (low < truth) & (truth < high)
            scores[name].append((error.mean(), covered.mean(), (high - low).mean()))
            if i == 0:
                probgen.plot.bands(found, "demand", at=np.arange(48) / 2, truth=day, ax=ax)
                ax.plot(slots / 2, readings, "o", color="C3")
                ax.set(title=f"{name} prior", xlabel="hour")
    for name, rows in scores.items():
        mean, error = np.mean(rows, 0), np.std(rows, 0) / max(1, len(rows) - 1) ** 0.5
        print(
            f"{name:9} error {mean[0]:.0f} ± {error[0]:.0f}, 90% intervals cover {mean[1]:.0%} ± "
            f"{error[1]:.0%} and are {mean[2]:.0f} wide"
        )
    figure.savefig(args.out, dpi=90)


if __name__ == "__main__":
    main()
