"""The command line on mixed tables. The floor only imports torch and reads the file."""

import subprocess
import sys
import tempfile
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


# A child starts from its parent's peak memory, so a small process stands in between.
MEASURE = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run([sys.executable, *sys.argv[1:]], check=True, capture_output=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e3)
"""


def python(folder, *line):
    command = [sys.executable, "-c", MEASURE, *line]
    return lambda: Cost(*map(float, subprocess.check_output(command, cwd=folder).split()))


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
                ("sample model -n 100000 --out drawn.csv --force", 1000),
                ("score model 1000.csv", 1000),
                ("impute model 1000.csv --out filled.csv --force", 1000),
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
