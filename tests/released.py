"""What a stored model must keep doing: `python -m tests.released v2` records a release's models.

The figures are means with their errors, so they hold whatever order random numbers are drawn in.
"""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import torch

import probgen

FOLDER = Path(__file__).parent / "stored" / "defaults"
FAMILIES = ("VAE", "HierarchicalVAE", "DDPM")
KINDS = ("array", "labelled", "mixed", "given")
ROWS, SAMPLES, IMPUTATIONS = 3, 2000, 400


def data(kind, n=600):
    """Return rows and their context. The tables have gaps, but none in their first rows."""
    rng = np.random.RandomState(0)  # Its stream is frozen.
    group, a, b = rng.randint(3, size=n), rng.normal(size=n), rng.normal(size=n)
    if kind in ("array", "labelled"):
        rows = np.stack([50 + 10 * (a + 2 * group), a**2 + 0.5 * b, 1e-3 * (a - b)], 1)
        return torch.tensor(rows).float(), torch.tensor(group) if kind == "labelled" else None
    frame = pd.DataFrame(
        {
            "change": a + group,
            "carat": np.exp(a / 2).round(2),
            "visits": rng.poisson(np.exp(b / 2 + 1)),
            "claim": rng.exponential(100, n) * (b > 0),
            "member": a + b > 0,
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.randint(300, size=n), "D"),
            "region": np.array(["north", "south", "west"])[group],
        }
    )
    for name in ("change", "carat", "region"):
        frame[name] = frame[name].where((rng.rand(n) > 0.1) | (frame.index < ROWS))
    given = ["change", "region"] if kind == "given" else []
    return frame.drop(columns=given), frame[given] if given else None


def observe(model, kind):
    """Return, for each call, its figures and their standard errors."""
    rows, context = (v if v is None else v[:ROWS] for v in data(kind))
    first = None if context is None else context[:1]
    holed = rows.copy() if isinstance(rows, pd.DataFrame) else rows.clone()
    cells = getattr(holed, "iloc", holed)
    cells[0, 0] = np.nan

    scores = model.log_likelihood(holed, context, samples=1024, seed=0)
    completed = model.impute(holed[:1], first, draws=IMPUTATIONS, seed=0)
    completed = pd.concat(completed) if isinstance(completed, list) else completed[:, 0]
    row = _row_of_fixed_noise(model, first)
    return {
        "sample": _shares(model.sample(SAMPLES, first, seed=0), rows, SAMPLES),
        "log_likelihood": (scores.value.numpy(), scores.stderr.numpy()),
        "impute": _shares(completed, rows, IMPUTATIONS / 2),
        "prior": (row, 1e-4 * abs(row)),
    }


def _shares(draws, marks, effective):
    """How often each cell, and each pair of cells, is at most that of a marked row."""
    draws, marks = (
        v if isinstance(v, pd.DataFrame) else pd.DataFrame(v.numpy()) for v in (draws, marks)
    )
    below = np.array([[draws[name] <= mark for mark in marks[name]] for name in marks])
    first, second = np.triu_indices(len(below))
    shares = (below[first] & below[second]).mean(2).ravel()
    return shares, np.sqrt((shares * (1 - shares) + 1 / effective) / effective)


def _row_of_fixed_noise(model, context):
    def program():
        return model.prior("x", context)

    shape = pyro.poutine.trace(program).get_trace().nodes["x.noise"]["value"].shape
    noise = torch.arange(1, shape.numel() + 1).sin().view(shape)
    return pyro.condition(program, {"x.noise": noise})().flatten().double().numpy()


def record(version):
    for family in FAMILIES:
        for kind in KINDS:
            path = FOLDER / f"{version}-{family.lower()}-{kind}.safetensors"
            if path.exists():
                continue
            model = getattr(probgen, family).from_data(*data(kind), seed=0)
            probgen.fit(model, *data(kind), seed=0, progress=False)
            model.save(path)
            found = observe(probgen.load(path), kind)
            figures = {
                call: [[float(f"{x:.7g}") for x in v] for v in pair] for call, pair in found.items()
            }
            path.with_suffix(".json").write_text(json.dumps(figures) + "\n")


if __name__ == "__main__":
    record(sys.argv[1])
