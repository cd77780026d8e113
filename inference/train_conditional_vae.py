"""Train a VAE on handwritten digits given their labels, with stock Pyro SVI, and classify by it."""

import sys
from pathlib import Path

import pyro
import torch
from pyro.infer import Trace_ELBO

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from inference import svi
from models import conditional_vae, digits


def main() -> None:
    args = svi.parser(__doc__, steps=1500).parse_args()
    pyro.set_rng_seed(args.seed)
    train, test = digits.load(args.device)
    model = conditional_vae.build().to(args.device)
    svi.train(model.model, model.guide, Trace_ELBO(), *train, steps=args.steps)
    svi.report(model.elbo(test.images, test.labels))

    bounds = torch.stack([model.elbo(test.images, label, samples=4).value for label in range(10)])
    right = (bounds.argmax(0) == test.labels).float().mean()
    print(f"the true label has the highest bound for {right:.0%} of them")


if __name__ == "__main__":
    main()
