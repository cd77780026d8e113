"""`posterior` against Pyro's NUTS on the same model, in seconds for 1000 effective draws."""

import arviz
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import MCMC, NUTS

import probgen
from benchmarks.speed.timing import Contest, Cost, timed


def per_thousand(infer, export=lambda found: found):
    """Go by the worst cell of the row that the prior draws."""
    found = []
    seconds = timed(lambda: found.append(infer())).seconds
    return Cost(1000 * seconds / float(arviz.ess(export(found[0]), var_names=["x"])["x"].min()))


def contests(args):
    time = torch.linspace(0, 3, 12)
    past = (1 + torch.rand(3000, 1)) * (time + 2 * torch.rand(3000, 1)).sin() + 0.05 * torch.randn(
        3000, 12
    )
    slots, y = torch.tensor([1, 4, 9], device=args.device), past[0, [1, 4, 9]].to(args.device)
    for family, draws in (("VAE", 200), ("HierarchicalVAE", 200), ("DDPM", 30)):

        def model(prior):
            x, noise = (
                prior.prior("x"),
                pyro.sample("noise", dist.LogNormal(y.new_tensor(-1.5), 0.5)),
            )
            pyro.sample("y", dist.Normal(x[slots], noise).to_event(1), obs=y)

        def nuts(prior, draws=draws):
            mcmc = MCMC(NUTS(model), draws, disable_progbar=True)
            with pyro.validation_enabled(False):
                return per_thousand(
                    lambda: mcmc.run(prior), lambda _: probgen.to_arviz(model, mcmc, prior)
                )

        prior = getattr(probgen, family).from_data(past)
        probgen.fit(prior, past, steps=1000, device=args.device, progress=False)
        yield Contest(
            f"`posterior`, {family} prior",
            lambda prior=prior: per_thousand(
                lambda: probgen.posterior(model, prior, progress=False)
            ),
            lambda prior=prior, nuts=nuts: nuts(prior),
            repeats=1,
        )
