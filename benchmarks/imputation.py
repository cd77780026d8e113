"""`impute` against scikit-learn's IterativeImputer, with a fifth of the held-out cells hidden.

The score is the CRPS in standard deviations of each column. Lower is better.
"""

import argparse
import time
import warnings

import numpy as np
import pandas as pd
import tables
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer

import probgen

DRAWS = 50


def theirs(train, holed):
    imputer = IterativeImputer(sample_posterior=True, random_state=0).fit(train)
    return np.stack([imputer.transform(holed) for _ in range(DRAWS)])


def judge(draws, truth, hidden, scale, rng):
    """Return each hidden cell's CRPS, and how often the central 90% holds the truth."""
    draws, truth = np.sort((draws / scale)[:, hidden], 0), (truth / scale)[hidden]
    n = len(draws)
    spread = (2 * np.arange(n) - n + 1) @ draws / (n * (n - 1))
    # Ranks are spread over ties, which are many among rounded values.
    rank = (draws < truth).sum(0) + rng.random(len(truth)) * ((draws == truth).sum(0) + 1)
    return np.abs(draws - truth).mean(0) - spread, np.mean(np.abs(rank / (n + 1) - 0.5) < 0.45)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument(
        "--tables",
        nargs="+",
        default=["wine", "penguins", "iris", "cultivars", "diabetes", "geyser"],
    )
    parser.add_argument("--model", default="DDPM")
    parser.add_argument("--rows", type=int, default=400, help="the most held-out rows")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    for name in args.tables:
        rng = np.random.default_rng(args.seed)
        x = rng.permutation(np.unique(tables.read(name, args.folder), axis=0))
        test, train = x[: len(x) // 5], x[len(x) // 5 :]
        test = np.resize(test, (args.rows, x.shape[1]))  # Few rows are hidden in several ways.
        hidden = rng.random(test.shape) < 0.2
        holed, frame = np.where(hidden, np.nan, test), pd.DataFrame(train)
        model = getattr(probgen, args.model).from_data(frame, seed=0)
        probgen.fit(model, frame, max_seconds=60, progress=False, seed=0)
        start = time.perf_counter()
        drawn = np.stack(model.impute(pd.DataFrame(holed), draws=DRAWS, seed=0))
        middle = time.perf_counter()
        peer = theirs(train, holed)
        seconds = middle - start, time.perf_counter() - middle
        (crps, covered), (rival, _) = (
            judge(d, test, hidden, train.std(0), rng) for d in (drawn, peer)
        )
        ratio = crps.mean() / rival.mean()
        error = (crps - ratio * rival).std() / rival.mean() / len(crps) ** 0.5
        print(
            f"{name}: CRPS {crps.mean():.3f}, {ratio:.2f} ± {error:.2f} of the peer's; covered "
            f"{covered:.1%}; {seconds[0]:.1f} s against {seconds[1]:.1f} s",
            flush=True,
        )


if __name__ == "__main__":
    main()
