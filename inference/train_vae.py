"""Train a VAE on handwritten digits with stock Pyro SVI."""

import sys
from pathlib import Path

import pyro
from pyro.infer import TraceMeanField_ELBO

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from inference import svi
from models import digits, vae


def main() -> None:
    args = svi.parser(__doc__, steps=2000).parse_args()
    pyro.set_rng_seed(args.seed)
    train, test = digits.load(args.device)
    model = vae.build().to(args.device)
    svi.train(model.model, model.guide, TraceMeanField_ELBO(), train.images, steps=args.steps)
    svi.report(model.elbo(test.images))


if __name__ == "__main__":
    main()
