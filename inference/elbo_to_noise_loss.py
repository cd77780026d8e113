"""Walk from the ELBO of a diffusion's chain to the noise loss, one estimate beside the next."""

import sys
from pathlib import Path

import pyro
import torch
from pyro.infer import Trace_ELBO, TraceMeanField_ELBO

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from inference import svi
from models import diffusion

REPEATS = 30


def main() -> None:
    args = svi.parser(__doc__, steps=500).parse_args()
    pyro.set_rng_seed(args.seed)
    train, x = diffusion.load(args.device)
    ddpm = diffusion.build(train).to(args.device)
    svi.train(ddpm.step_model, ddpm.step_guide, Trace_ELBO(), train, steps=args.steps)
    later_steps = range(2, ddpm.schedule.timesteps + 1)

    def traced(elbo, model, guide):
        return lambda: -elbo.loss(model, guide, x) / len(x)

    def summed(step_term):
        """The bound, with each step's KL replaced by step_term(t, noise)."""

        def estimate():
            terms = ddpm.elbo(x).terms
            steps = sum(step_term(t, torch.randn_like(x)) for t in later_steps)
            return (terms["reconstruction"] - terms["prior"] - steps).mean().item()

        return estimate

    def simplified():
        t = torch.randint(1, ddpm.schedule.timesteps + 1, (len(x),))
        return ddpm.noise_loss(x, t, torch.randn_like(x)).mean().item()

    roads = {
        "the chain, its guide run forward": traced(Trace_ELBO(), ddpm.model, ddpm.forward_guide),
        "the same guide, as bridges from the top": traced(Trace_ELBO(), ddpm.model, ddpm.guide),
        "each site's KL in closed form": traced(TraceMeanField_ELBO(), ddpm.model, ddpm.guide),
        "each x_t drawn alone: a sum of step_kl": summed(lambda t, eps: ddpm.step_kl(x, t, eps)),
        "each KL as loss_weight * noise_loss": summed(
            lambda t, eps: ddpm.loss_weight(t) * ddpm.noise_loss(x, t, eps)
        ),
        "one random step per row": traced(Trace_ELBO(), ddpm.step_model, ddpm.step_guide),
    }
    print("\nOne bound, in nats per held-out row, with its Monte Carlo error:")
    for name, road in roads.items():
        show(name, road)
    print("\nDropping the weights gives a training loss that bounds nothing:")
    show("the noise loss at a uniform step", simplified)


@torch.no_grad()
def show(name, estimate) -> None:
    values = torch.tensor([estimate() for _ in range(REPEATS)])
    print(f"  {name:42}{values.mean():8.3f} ± {values.std() / REPEATS**0.5:.3f}")


if __name__ == "__main__":
    main()
