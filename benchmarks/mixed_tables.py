"""How well a gradient-boosted classifier tells samples of a mixed table from held-out rows."""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.neighbors import NearestNeighbors

import probgen

FILES = {
    "diamonds": ("diamonds/diamonds.csv", 1),
    "penguins": ("penguins/penguins_raw.csv", 20),
    "wine": ("wine_quality/winequality-white.csv", 1),
}


def ours(family, train, n, seconds, seed):
    model = getattr(probgen, family).from_data(train, seed=seed)
    probgen.fit(model, train, max_seconds=seconds, progress=False, seed=seed)
    return model.sample(n, seed=seed)


def tvae(table, train, n, seconds):
    """ctgan's TVAE, for as many epochs as fit in the time, with its samples rounded."""
    from ctgan import TVAE

    labels = [column.name for column in table.columns if column.labels]
    rows = pd.DataFrame(table.numbers(train, "train"), columns=table.names).dropna()

    def trained(epochs):
        start, model = time.perf_counter(), TVAE(epochs=epochs, enable_gpu=False)
        model.fit(rows, labels)
        return model, time.perf_counter() - start

    (_, one), (_, three) = trained(1), trained(3)
    model, _ = trained(int(np.clip(seconds / max((three - one) / 2, 0.01), 1, 300)))
    steps = np.array([column.step or 1e-9 for column in table.columns])
    return table.frame(((model.sample(n) / steps).round() * steps).round(6).to_numpy())


def auc(table, real, drawn):
    x = np.concatenate([table.numbers(rows, "rows") for rows in (real, drawn)])
    labelled = [len(column.labels) > 2 for column in table.columns]
    judge = HistGradientBoostingClassifier(categorical_features=labelled, random_state=0)
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    return cross_val_score(judge, x, np.arange(len(x)) < len(real), cv=folds, scoring="roc_auc")


def nearer_to_training(table, train, held, drawn):
    """Return the share of samples nearer to a training row than to as many held-out ones."""
    train, held, drawn = (table.numbers(v, "rows") for v in (train[: len(held)], held, drawn))
    centre, scale = np.nanmean(train, 0), np.nanstd(train, 0) + 1e-9
    train, held, drawn = (np.nan_to_num((v - centre) / scale) for v in (train, held, drawn))
    a, b = (NearestNeighbors(n_neighbors=1).fit(v).kneighbors(drawn)[0] for v in (train, held))
    return np.mean((a < b) + (a == b) / 2)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("table", choices=FILES)
    parser.add_argument("--models", nargs="+", default=["DDPM"], help="also VAE, or TVAE")
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--splits", type=int)
    args = parser.parse_args()
    file, splits = FILES[args.table]
    data = pd.read_csv(args.folder / file, sep=None, engine="python").drop_duplicates()
    table = probgen.VAE.from_data(data).types
    data = data[table.names]
    for name in args.models:
        found = []
        for seed in range(args.splits or splits):
            shuffled = data.sample(frac=1, random_state=seed)
            held, train = shuffled[: len(data) // 5], shuffled[len(data) // 5 :]
            if name == "TVAE":
                drawn = tvae(table, train, len(held), args.seconds)
            else:
                drawn = ours(name, train, len(held), args.seconds, seed)
            near = nearer_to_training(table, train, held, drawn)
            found.append((auc(table, held, drawn).mean(), near))
        mean, error = np.mean(found, 0), np.std(found, 0) / max(1, len(found) - 1) ** 0.5
        print(
            f"{name}: AUC {mean[0]:.3f} ± {error[0]:.3f}, nearer to a training row "
            f"{mean[1]:.3f} ± {error[1]:.3f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
