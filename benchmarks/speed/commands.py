"""The command line on mixed tables. The floor only imports torch and reads the file."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.speed.timing import Contest, Cost


def simulate(n):
    rng = np.random.default_rng(0)
    size, kind = rng.normal(size=n), rng.integers(4, size=n)
    columns = {
        "kind": np.array(["north", "south", "east", "west"])[kind],
        "price": np.exp(size / 2 + kind / 4).round(2),
        "visits": rng.poisson(np.exp(size / 2)),
        "change": np.where(rng.random(n) < 0.05, np.nan, size + rng.normal(size=n)),
        "day": np.datetime64("2024-01-01") + rng.integers(365, size=n),
        "member": size + rng.normal(size=n) > 0,
    }
    return pd.DataFrame(columns)


def python(folder, *line):
    def work():
        start, quiet = time.perf_counter(), subprocess.DEVNULL
        process = subprocess.Popen([sys.executable, *line], cwd=folder, stdout=quiet, stderr=quiet)
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0, line
        return Cost(time.perf_counter() - start, usage.ru_maxrss / 1e3)

    return work


def contests(args):
    with tempfile.TemporaryDirectory() as folder:
        yield Contest(
            "`probgen --help`",
            python(folder, "-m", "probgen", "--help"),
            None,
            python(folder, "-c", ""),
        )
        for n in (1000, 100_000, 1_000_000):
            simulate(n).to_csv(Path(folder) / f"{n}.csv", index=False)
        for family in ("vae", "ddpm"):
            lines = [
                *(
                    (f"fit {n}.csv --model {family} --steps 200 --out model", n)
                    for n in (100_000, 1_000_000)
                ),
                ("sample model -n 100000 --out drawn.csv", 1000),
                ("score model 1000.csv", 1000),
                ("impute model 1000.csv --out filled.csv", 1000),
            ]
            for line, n in lines:
                rows = 100_000 if "sample" in line else n
                yield Contest(
                    f"`probgen {line.split()[0]}`, {family}, {rows:,} rows",
                    python(folder, "-m", "probgen", *line.split(), "--device", str(args.device)),
                    None,
                    python(folder, "-c", f"import pandas, torch; pandas.read_csv('{n}.csv')"),
                    repeats=1,
                )
