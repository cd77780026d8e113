"""Held-out log-likelihood on tables: the default Mixture and DDPM against two peers."""

import argparse
import copy
import time

import numpy as np
import tables
import torch
import zuko
from sklearn.mixture import GaussianMixture
from sklearn.model_selection import GridSearchCV

import probgen

MAX_SCORED = 2000


def mixture(train, test, seconds):
    """The number of parts and the ridge are chosen by three-fold cross-validation."""
    parts = [k for k in (1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32) if 10 * k <= len(train)]
    large = len(train) > 10_000  # There the most parts win, and the search is slow.
    grid = {"n_components": parts[-2:] if large else parts}
    grid["reg_covar"] = [1e-6, 1e-4] if large else [1e-9, 1e-8, 1e-7, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2]
    search = GridSearchCV(GaussianMixture(random_state=0), grid, cv=3).fit(train)
    return search.best_estimator_.score_samples(test)


def spline_flow(train, test, seconds):
    """zuko's neural spline flow, keeping the weights that did best on a tenth of the rows."""
    torch.manual_seed(0)
    held, rows = torch.tensor(train).float().tensor_split([min(len(train) // 10, 4096)])
    flow = zuko.flows.NSF(train.shape[1], transforms=3, hidden_features=(128, 128))
    optimizer = torch.optim.Adam(flow.parameters(), 1e-3, fused=True)
    best, waited, deadline = (-np.inf, flow), 0, time.monotonic() + seconds
    while time.monotonic() < deadline and waited < 20:
        for _ in range(max(5, min(100, len(rows) // 256))):
            optimizer.zero_grad()
            (-flow().log_prob(rows[torch.randint(len(rows), (256,))]).mean()).backward()
            optimizer.step()
        with torch.no_grad():
            score = flow().log_prob(held).mean().item()
        best, waited = ((score, copy.deepcopy(flow)), 0) if score > best[0] else (best, waited + 1)
    with torch.no_grad():
        return best[1]().log_prob(torch.tensor(test).float()).numpy()


def our_mixture(train, test, seconds):
    model = probgen.Mixture(train.shape[1:])
    probgen.fit(model, train, max_seconds=seconds, progress=False)
    return model.log_likelihood(test).value.numpy()


def ddpm(train, test, seconds):
    start = time.monotonic()
    model = probgen.DDPM.from_data(train, seed=0)
    left = seconds - (time.monotonic() - start)
    probgen.fit(model, train, max_seconds=left, device="cpu", progress=False, seed=0)
    return model.log_likelihood(test, seed=0).value.numpy()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="holds the files named in tables.py")
    parser.add_argument("names", nargs="*", default=tables.NAMES)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--step", choices=tables.STEPS, default="finest", help="the noise's width")
    parser.add_argument("--seed", type=int, default=0, help="picks the split")
    args = parser.parse_args()
    print("| Table | Training rows x columns | scikit-learn | Spline flow | `Mixture` | `DDPM` |")
    for name in args.names:
        train, test = tables.prepare(name, args.folder, args.step, args.seed)
        scores, seconds = [], []
        for method in (mixture, spline_flow, our_mixture, ddpm):
            start = time.monotonic()
            scores.append(method(train, test[:MAX_SCORED], args.seconds))
            seconds.append(time.monotonic() - start)
        cells = [name, " x ".join(map(str, train.shape)), *(f"{v.mean():.2f}" for v in scores)]
        for i in (2, 3):
            lead = scores[i] - max(scores[:2], key=np.mean)
            cells[2 + i] += f" ({lead.mean():+.2f} ± {lead.std(ddof=1) / len(lead) ** 0.5:.2f})"
        print(
            f"| {' | '.join(cells)} | speed-up of the mixture {seconds[0] / seconds[2]:.1f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
