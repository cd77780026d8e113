"""Time a DDPM's training, scoring and sampling against plain Pyro and the bare network.

    python benchmarks/diffusion_speed.py [--device cuda]

The peer is the same model written by hand in Pyro, around the same network. The floor is that
network alone, on as many rows as the work needs. Each time is the median of the repeats.
"""

import argparse
import statistics
import time

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI, Trace_ELBO

import probgen

T = 1000
CASES = [((8,), 8), ((8,), 128), ((200,), 128), ((1, 8, 8), 16)]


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

    @torch.no_grad()
    def sample(self, x):
        state = torch.randn_like(x)
        for t in range(T, 0, -1):
            state = self.reverse(state, t).sample()


def seconds(work, device, repeats):
    times = []
    for _ in range(repeats + 1):  # The first is a warm-up.
        began = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])


def contests(x):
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
        "fit, 300 steps": (
            lambda: probgen.fit(ddpm, rows, lr=1e-5, **options),
            by_hand_steps,
            bare(x, 300, train=True),
        ),
        "SVI on the step pair, 300 steps": (
            svi(ddpm.step_model, ddpm.step_guide, 300),
            by_hand_steps,
            bare(x, 300, train=True),
        ),
        "SVI on the whole chain, 1 step": (
            svi(ddpm.model, ddpm.guide, 1),
            svi(hand.model, hand.guide, 1),
            bare(rows, T // 16, train=True),
        ),
        "elbo": (
            lambda: ddpm.elbo(x),
            torch.no_grad()(lambda: Trace_ELBO().loss(hand.model, hand.guide, x)),
            bare(rows, T // 16),
        ),
        "sample": (
            lambda: ddpm.sample(len(x), sampler="ancestral"),
            lambda: hand.sample(x),
            bare(x, T),
        ),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    torch.manual_seed(0)
    print(f"torch {torch.__version__}, {args.device}, {torch.get_num_threads()} threads, T = {T}")
    for shape, n in CASES:
        print(
            f"\n{f'{n} rows of shape {shape}':34}{'seconds':>8}{'speed-up':>10}{'over floor':>12}"
        )
        for name, works in contests(torch.randn(n, *shape, device=args.device)).items():
            ours, peer, floor = (seconds(work, args.device, args.repeats) for work in works)
            print(f"{name:34}{ours:8.3f}{peer / ours:10.2f}{ours / floor:12.2f}", flush=True)


if __name__ == "__main__":
    main()
