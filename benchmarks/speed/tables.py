"""Default models of small, long and wide tables. The peer for `impute` is scikit-learn's."""

import numpy as np
import torch
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer

import probgen
from benchmarks.speed.timing import Contest

SIZES = [(200, 2), (1_000_000, 10), (5000, 1000)]


def simulate(rows, columns):
    hidden = torch.randn(rows, 3) + 3 * torch.randint(2, (rows, 1))
    return (hidden @ torch.randn(3, columns) / 3).sinh() + 0.3 * torch.randn(rows, columns)


def forwards(model, rows):
    """Return the work of the bare network that draws rows, on this many."""
    network = model.network if model.family == "DDPM" else model.decoder
    size = model.shape[0] if model.family == "DDPM" else model.latent_dims[0]
    batch = model.like.new_ones(min(rows, 2048), size)
    inputs = (batch, batch[:, 0]) if model.family == "DDPM" else (batch,)
    return torch.no_grad()(lambda: [network(*inputs) is None for _ in range(rows // len(batch))])


def for_one(family, x, device):
    (rows, columns), model = x.shape, []
    name, n = f"{family}, {rows:,} x {columns}", 2_000_000 // max(20, columns)

    def train():
        model[:] = [getattr(probgen, family).from_data(x)]
        probgen.fit(model[0], x, steps=200, device=device, progress=False)

    def floor(rows):
        return lambda: forwards(model[0], rows)()

    yield Contest(f"{name}: `from_data` and 200 steps", train, repeats=1)
    if not model:
        train()
    calls, scored = (24, 96 * (1 + min(columns, 33))) if family == "DDPM" else (1, 1024)
    few = x[: 200 if columns < 100 else 4]
    yield Contest(f"{name}: `sample` {n:,}", lambda: model[0].sample(n), None, floor(calls * n), 1)
    yield Contest(
        f"{name}: score {len(few)}",
        lambda: model[0].log_likelihood(few),
        None,
        floor(scored * len(few)),
        1,
    )
    if columns < 100:
        holed = few.masked_fill(torch.rand_like(few) < 0.2, torch.nan)

        def peer():
            imputer = IterativeImputer(sample_posterior=True).fit(x[:5000].numpy())
            np.stack([imputer.transform(holed.numpy()) for _ in range(100)])

        yield Contest(
            f"{name}: `impute` {len(few)}", lambda: model[0].impute(holed), peer, repeats=1
        )


def contests(args):
    for size in SIZES:
        for family in ("VAE", "HierarchicalVAE", "DDPM"):
            yield from for_one(family, simulate(*size), args.device)
