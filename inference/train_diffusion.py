"""Train a diffusion model on two half-moons with stock Pyro SVI."""

import sys
from pathlib import Path

import pyro
from pyro.infer import TraceMeanField_ELBO

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from inference import svi
from models import diffusion


def main() -> None:
    parser = svi.parser(__doc__, steps=2000)
    parser.add_argument(
        "--chain", action="store_true", help="trace every step, rather than one random step per row"
    )
    args = parser.parse_args()
    pyro.set_rng_seed(args.seed)
    train, test = diffusion.load(args.device)
    ddpm = diffusion.build(train).to(args.device)
    pair = (ddpm.model, ddpm.guide) if args.chain else (ddpm.step_model, ddpm.step_guide)
    svi.train(*pair, TraceMeanField_ELBO(), train, steps=args.steps)
    svi.report(ddpm.elbo(test))


if __name__ == "__main__":
    main()
