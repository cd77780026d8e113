"""Recover held-out children's growth curves from four measurements each, under two priors."""

import sys
from pathlib import Path

import arviz
import matplotlib.pyplot as plt
import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import probgen
from inference import options
from models import growth


def average(values: np.ndarray, form: str = ".2f") -> str:
    """Format the mean of one value for each child, with its standard error."""
    return f"{values.mean():{form}} ± {values.std(ddof=1) / len(values) ** 0.5:{form}}"


def report(name: str, idata, truth: np.ndarray, unseen: np.ndarray) -> np.ndarray:
    """Print the scores at unseen ages and the run's findings. Returns each child's error."""
    found, facts = idata.posterior, idata.posterior.attrs
    low, median, high = np.quantile(found["curve"].values, [0.05, 0.5, 0.95], (0, 1))
    scores = np.abs(median - truth), (low < truth) & (truth < high), high - low
    error, covered, width = (score.mean(1, where=unseen) for score in scores)
    noise, bias = found["noise"].values, found["bias"].values
    print(
        f"{name:9} error {average(error)} cm, 90% intervals cover {average(covered, '.0%')} and "
        f"are {width.mean():.1f} cm wide\n"
        f"{'':9} noise {noise.mean():.2f} ± {noise.std():.2f} (truly {growth.NOISE}), bias "
        f"{bias.mean():.2f} ± {bias.std():.2f} (truly {growth.BIAS})\n"
        f"{'':9} converged {facts['converged']}, log evidence {facts['log_evidence']:.2f} ± "
        f"{facts['log_evidence_stderr']:.2f}, evidence_reliable {facts['evidence_reliable']}"
    )
    return error


def compare(results: dict) -> None:
    """Print leave-one-child-out cross-validation. `log_likelihood` would leave out one visit."""
    scores = {}
    for name, idata in results.items():
        if "group_log_likelihood" not in idata:
            print(f"{name}: no leave-one-child-out. {idata.posterior.attrs['log_likelihood_note']}")
            return
        by_child = idata.copy()
        by_child["log_likelihood"] = idata["group_log_likelihood"]
        scores[name] = arviz.loo(by_child, pointwise=True)
        print(f"{name:9} leave-one-child-out: largest Pareto k {scores[name].pareto_k.max():.2f}")
    print(arviz.compare(scores).round(2).to_string())


def main() -> None:
    parser = options.parser(__doc__, "growth.png")
    parser.add_argument("--data", help="the Berkeley growth data's CSV file; simulated by default")
    parser.add_argument("--quarter", type=int, default=4, choices=[1, 2, 3, 4], help="to hold out")
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    train, test = growth.load(args.data, args.quarter)
    who, at, y = growth.measure(test.heights)
    unseen = np.ones(test.heights.shape, dtype=bool)
    unseen[who, at] = False
    vae = probgen.VAE.from_data(train.heights, train.sex)
    probgen.fit(vae, train.heights, train.sex, steps=args.steps)

    results, errors = {}, []
    for name, prior in {"VAE": vae.prior, "Gaussian": growth.gaussian_prior(train)}.items():
        results[name] = probgen.posterior(
            growth.model, prior, test.sex, who, at, y, **options.for_posterior(args)
        )
        errors.append(report(name, results[name], test.heights.numpy(), unseen))
    print(f"the VAE's error less the Gaussian's: {average(errors[0] - errors[1])} cm")
    compare(results)

    # A whole curve spans a metre, which would hide the intervals.
    figure, panels = plt.subplots(
        2, 3, figsize=(10, 5.4), sharex=True, sharey="col", layout="constrained"
    )
    for row, (name, idata) in zip(panels, results.items(), strict=True):
        for child, ax in enumerate(row):
            sex, seen = test.sex[child], who == child
            usual = train.heights[train.sex == sex].mean(0)
            gaps = {"posterior": idata.posterior.dataset[["curve"]] - usual.numpy()}
            truth = test.heights[child] - usual
            probgen.plot.bands(gaps, "curve", at=growth.AGES, truth=truth, ax=ax, child=child)
            ax.plot(growth.AGES[at[seen]], y[seen] - usual[at[seen]], "o", color="C3")
            ax.set(title=f"{growth.SEXES[sex]}, {name} prior", xlabel="", ylabel="")
            ax.get_legend().set_visible(ax is panels[0, 0])
    figure.supxlabel("age in years")
    figure.supylabel("height less the mean for age and sex, in cm")
    figure.savefig(args.out, dpi=90)


if __name__ == "__main__":
    main()
