"""The plain Pyro training loop, and the options, that the scripts here share."""

import argparse
from collections.abc import Callable

import pyro
import torch
from pyro.infer import ELBO, SVI
from torch import Tensor

import probgen


def parser(description: str, steps: int) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--device", default="cpu", help="such as cpu or cuda")
    options.add_argument("--steps", type=int, default=steps)
    options.add_argument("--seed", type=int, default=0)
    return options


def train(model: Callable, guide: Callable, loss: ELBO, *data: Tensor, steps: int) -> None:
    """Run SVI on minibatches of the data, which is the rows and then any contexts."""
    svi = SVI(model, guide, pyro.optim.Adam({"lr": 3e-3}), loss)
    size, losses = len(data[0]), []
    for step in range(1, steps + 1):
        batch = torch.randperm(size)[:128]
        # size= scales the batch up to the whole data set.
        losses.append(svi.step(*(part[batch] for part in data), size=size) / size)
        if step % max(1, steps // 5) == 0:
            print(f"step {step:5}: loss {sum(losses) / len(losses):.3f} nats per row")
            losses.clear()


def report(estimate: probgen.Estimate) -> None:
    mean, error = estimate.value.mean(), estimate.value.std() / len(estimate.value) ** 0.5
    print(f"held-out bound: {mean:.3f} ± {error:.3f} nats per row")
