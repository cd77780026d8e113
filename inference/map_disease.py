"""Map a disease's risk with a VAE that has learned a spatial prior, and with that prior itself."""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import probgen
from inference import options
from models import disease_map


def main() -> None:
    parser = options.parser(__doc__, "disease.png")
    parser.add_argument("--data", help="the lip cancer data's folder; simulated by default")
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    data = disease_map.load(args.data)
    exact = disease_map.Autoregression(data.neighbours)
    fields = exact.sample(100_000)
    vae = probgen.VAE.from_data(fields, latent_dim=fields.shape[1])
    probgen.fit(vae, fields, steps=args.steps)

    figure, ax = plt.subplots(figsize=(10, 3.6), layout="constrained")
    found = []
    for shift, (name, prior) in enumerate({"exact": exact.prior, "VAE": vae.prior}.items()):
        idata = probgen.posterior(disease_map.model, prior, data, **options.for_posterior(args))
        risk, facts = (
            idata.posterior["log_risk"].values.reshape(-1, len(data.expected)),
            idata.posterior.attrs,
        )
        slope = idata.posterior["slope"].values
        print(
            f"{name:6} slope {slope.mean():.3f} ± {slope.std():.3f}, log evidence "
            f"{facts['log_evidence']:.2f} ± {facts['log_evidence_stderr']:.2f}"
        )
        found.append((risk.mean(0), risk.std(0)))
        order = found[0][0].argsort()
        low, middle, high = np.exp(np.quantile(risk, [0.05, 0.5, 0.95], 0))[:, order]
        places = np.arange(len(order)) + 0.3 * shift
        ax.errorbar(places, middle, [middle - low, high - middle], fmt=".", label=f"{name} prior")
    (mean, spread), (learned_mean, learned_spread) = found
    gaps, ratios = np.abs(learned_mean - mean) / spread, learned_spread / spread
    print(
        f"log risks: means differ by {gaps.mean():.2f} posterior sd on average and "
        f"{gaps.max():.2f} at most; sd ratios from {ratios.min():.2f} to {ratios.max():.2f}"
    )
    ax.set(xlabel="districts, by risk", ylabel="relative risk, with 90% interval", yscale="log")
    ax.legend()
    figure.savefig(args.out, dpi=90)


if __name__ == "__main__":
    main()
