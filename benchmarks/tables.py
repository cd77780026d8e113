"""Tables for the quality benchmark, prepared alike for every method."""

from pathlib import Path

import numpy as np
import pandas as pd
from sklearn import datasets

# Name: the file under the data folder, and the columns to leave out.
FILES = {
    "wine": ("wine_quality/winequality-white.csv", ["quality"]),
    "diamonds": ("diamonds/diamonds.csv", ["cut", "color", "clarity"]),
    "electricity": ("vic_elec/vic_elec_daily.csv", []),
    "spectra": ("tecator/tecator.csv", ["water", "fat", "protein"]),
    "penguins": ("penguins/penguins.csv", ["species", "island", "sex", "year"]),
    "geyser": ("faithful/faithful.csv", []),
}
PACKAGED = {
    "iris": datasets.load_iris,
    "cultivars": datasets.load_wine,
    "tumours": datasets.load_breast_cancer,
    "diabetes": lambda: datasets.load_diabetes(scaled=False),
}
NAMES = [*FILES, *PACKAGED, "mixture"]


def read(name, folder):
    if name in PACKAGED:
        return PACKAGED[name]().data
    if name == "mixture":  # The peer's own kind of data: five Gaussians in six dimensions.
        rng = np.random.default_rng(0)
        means, roots = 3 * rng.normal(size=(5, 6)), rng.normal(size=(5, 6, 6)) / 2
        part = rng.integers(5, size=3000)
        return means[part] + np.einsum("nij,nj->ni", roots[part], rng.normal(size=(3000, 6)))
    file, unused = FILES[name]
    frame = pd.read_csv(Path(folder) / file, sep=";" if name == "wine" else ",")
    return frame.drop(columns=unused).dropna().to_numpy(float)


def finest_step(column):
    return np.diff(np.unique(column)).min()


def usual_step(column):
    """Return the coarsest power of ten on which nearly all values lie, or 0 if there is none."""
    for step in 10.0 ** np.arange(0, -7, -1):
        if np.mean(np.abs(column / step - np.round(column / step)) < 1e-4) >= 0.95:
            return step
    return 0.0


STEPS = {"finest": finest_step, "usual": usual_step}


def prepare(name, folder, step="finest", seed=0):
    """Drop duplicates, smooth the rounding, hold out a fifth, and standardise."""
    rng = np.random.default_rng(seed)
    x = np.unique(read(name, folder), axis=0)
    x = x + rng.uniform(-0.5, 0.5, x.shape) * [STEPS[step](column) for column in x.T]
    test, train = np.split(rng.permutation(x), [len(x) // 5])
    mean, scale = train.mean(0), train.std(0)
    return (train - mean) / scale, (test - mean) / scale
