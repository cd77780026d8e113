"""A DDPM against the same model written by hand in Pyro, and against diffusers' training loop."""

import copy

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI, Trace_ELBO

import probgen
from benchmarks.speed.timing import Contest, race
from benchmarks.speed.vaes import large_rows
from probgen.testing import GaussianMixture

T = 1000
CASES = [((8,), 8), ((8,), 128)]


class ByHand:
    """A noise-predicting DDPM with reverse variance beta, as one would write it from the paper."""

    def __init__(self, network, betas, event_dim):
        self.network, self.event_dim = network, event_dim
        self.beta = torch.cat([betas.new_zeros(1), betas])
        self.abar = (1 - self.beta).cumprod(0)

    def reverse(self, x_t, t):
        beta, abar = self.beta[t], self.abar[t]
        noise = self.network(x_t, x_t.new_full((len(x_t),), t))
        mean = (x_t - beta / (1 - abar).sqrt() * noise) / (1 - beta).sqrt()
        return dist.Normal(mean, beta.sqrt()).to_event(self.event_dim)

    def model(self, x):
        pyro.module("network", self.network)
        with pyro.plate("rows", len(x)):
            top = dist.Normal(torch.zeros_like(x), 1).to_event(self.event_dim)
            state = pyro.sample(f"x_{T}", top)
            for t in range(T, 0, -1):
                state = pyro.sample(f"x_{t - 1}", self.reverse(state, t), obs=x if t == 1 else None)

    def guide(self, x):
        with pyro.plate("rows", len(x)):
            for t in range(1, T + 1):
                q = dist.Normal((1 - self.beta[t]).sqrt() * x, self.beta[t].sqrt())
                x = pyro.sample(f"x_{t}", q.to_event(self.event_dim))

    def step_model(self, x):
        pyro.module("network", self.network)
        with pyro.plate("rows", len(x)):
            t, noise = torch.randint(1, T + 1, (len(x),), device=x.device), torch.randn_like(x)
            abar = self.abar[t].view(-1, *[1] * self.event_dim)
            predicted = self.network(abar.sqrt() * x + (1 - abar).sqrt() * noise, t.float())
            pyro.sample("noise", dist.Normal(predicted, 1).to_event(self.event_dim), obs=noise)

    def pick(self, x):
        """The guide of the same pair as probgen's, in which the step and the noise are sites."""
        with pyro.plate("rows", len(x)):
            return self._pick(x)

    def _pick(self, x):
        u = pyro.sample("u", dist.Uniform(x.new_zeros(()), 1).mask(False))
        noise = dist.Normal(torch.zeros_like(x), 1).to_event(self.event_dim).mask(False)
        return (u * T).long().clamp(max=T - 1) + 1, pyro.sample("noise", noise)

    def bound(self, x):
        pyro.module("network", self.network)
        with pyro.plate("rows", len(x)):
            t, noise = self._pick(x)
            abar, beta = self.abar[t].view(-1, *[1] * self.event_dim), self.beta[t]
            predicted = self.network(abar.sqrt() * x + (1 - abar).sqrt() * noise, t.float())
            weight = T * beta / (2 * (1 - beta) * (1 - self.abar[t]))
            top = self.abar[T] * x.square().flatten(1).sum(1) / 2
            pyro.factor("bound", -weight * (predicted - noise).square().flatten(1).sum(1) - top)

    @torch.no_grad()
    def sample(self, x):
        state = torch.randn_like(x)
        for t in range(T, 0, -1):
            state = self.reverse(state, t).sample()


def works(x):
    """Return each piece of work as (ours, the peer's, the bare network's)."""
    options = {"prediction": "noise", "tabular": False}  # The very model that the peer has.
    ddpm = probgen.DDPM(x.shape[1:], probgen.Schedule.linear(T), **options).to(x.device)
    hand = ByHand(ddpm.network, ddpm.schedule.betas.to(x), x.ndim - 1)
    adam = torch.optim.Adam(ddpm.parameters(), 1e-5, fused=True)
    rows = x.repeat_interleave(16, 0)

    def svi(model, guide, steps):
        trainer = SVI(model, guide, pyro.optim.Adam({"lr": 1e-5}), Trace_ELBO())

        def work():
            pyro.clear_param_store()
            with pyro.validation_enabled(False):  # The quicker setting.
                for _ in range(steps):
                    trainer.step(x)

        return work

    def bare(batch, calls, train=False):
        def work():
            for _ in range(calls):
                with torch.set_grad_enabled(train):
                    output = ddpm.network(batch, batch.new_ones(len(batch)))
                if train:
                    adam.zero_grad()
                    output.square().mean().backward()
                    adam.step()

        return work

    options = {"steps": 300, "batch_size": len(x), "device": x.device, "progress": False}
    by_hand_steps = svi(hand.step_model, lambda x: None, 300)
    return {
        "`fit`, 300 steps": (
            lambda: probgen.fit(ddpm, rows, lr=1e-5, **options),
            by_hand_steps,
            bare(x, 300, train=True),
        ),
        "stock SVI, step pair": (
            svi(ddpm.step_model, ddpm.step_guide, 300),
            svi(hand.bound, hand.pick, 300),
            bare(x, 300, train=True),
        ),
        "the same, against a plain noise loss": (
            svi(ddpm.step_model, ddpm.step_guide, 300),
            by_hand_steps,
            bare(x, 300, train=True),
        ),
        "stock SVI, explicit chain": (
            svi(ddpm.model, ddpm.guide, 1),
            svi(hand.model, hand.guide, 1),
            bare(rows, T // 16, train=True),
        ),
        "`elbo`": (
            lambda: ddpm.elbo(x),
            torch.no_grad()(lambda: Trace_ELBO().loss(hand.model, hand.guide, x)),
            bare(rows, T // 16),
        ),
        "ancestral `sample`": (
            lambda: ddpm.sample(len(x), sampler="ancestral"),
            lambda: hand.sample(x),
            bare(x, T),
        ),
    }


def contests(args):
    for shape, n in CASES:
        for name, three in works(torch.randn(n, *shape, device=args.device)).items():
            yield Contest(f"DDPM, batch {n}: {name}", *three, repeats=2)


def run_diffusers(network, x, size, steps):
    """The loop of diffusers' training example, with its cosine decay, and a fused optimiser."""
    import diffusers

    scheduler = diffusers.DDPMScheduler()
    adam = torch.optim.AdamW(
        network.parameters(), 2e-3, (0.95, 0.999), weight_decay=1e-6, fused=True
    )
    decay = diffusers.optimization.get_cosine_schedule_with_warmup(adam, steps // 20, steps)
    for _ in range(steps):
        rows = x[torch.randint(len(x), (size,), device=x.device)]
        noise, index = torch.randn_like(rows), torch.randint(T, (size,), device=x.device)
        predicted = network(scheduler.add_noise(rows, noise, index), index + 1.0)
        adam.zero_grad()
        torch.nn.functional.mse_loss(predicted, noise).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        adam.step()
        decay.step()


def noise_race(name, rows, size, steps):
    rows = (rows - rows.mean()) / rows.std()
    train, test = rows[:-2000], rows[-2000:].repeat_interleave(max(1, 100 // rows[0].numel()), 0)
    t, noise = torch.randint(1, T + 1, (len(test),)), torch.randn_like(test)
    start = probgen.DDPM(
        rows.shape[1:], probgen.Schedule.linear(T), prediction="noise", tabular=False
    )

    def scorer(model):
        return torch.no_grad()(lambda: model.noise_loss(test, t, noise).mean())

    def peer(steps):
        run_diffusers((model := copy.deepcopy(start).to(rows.device)).network, train, size, steps)
        return scorer(model)

    def ours(steps):
        options = {
            "objective": "noise",
            "learn_units": False,
            "device": rows.device,
            "progress": False,
        }
        # The same network and first weights, read as a velocity, which is probgen's default.
        model = probgen.DDPM(start.shape, start.schedule, tabular=False)
        model.network.load_state_dict(start.network.state_dict())
        probgen.fit(model, train, steps=steps, batch_size=size, **options)
        return scorer(model)

    return race(f"DDPM of {name}: to the noise loss of {steps} steps", peer, ours, steps)


def races(args):
    roots = torch.randn(8, 10, 10, dtype=torch.float64) / 8
    law = GaussianMixture(
        torch.ones(8), torch.randn(8, 10), roots @ roots.mT + 0.01 * torch.eye(10)
    )
    yield noise_race("a table", law.sample(50_000).float().to(args.device), 256, 6000)
    images = torch.nn.functional.avg_pool2d(large_rows(args.images).view(-1, 1, 28, 28), 2)
    yield noise_race("14 x 14 images", images.to(args.device), 64, 1000)
