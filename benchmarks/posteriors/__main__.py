"""Race probgen.posterior against NumPyro's NUTS: python -m benchmarks.posteriors FOLDER

The figure is the least bulk ESS of any latent cell, per second, compilation included.
"""

import argparse
import pickle
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import arviz as az
import numpy as np
import torch

from benchmarks.posteriors import hierarchy, published

NAMES = (*published.NAMES, *hierarchy.NAMES)
OURS_ONLY = {"hierarchy_3000"}
# Deterministic sites, which are compared with the reference but have no part in the ESS.
DERIVED = {"eight_schools_noncentered": "theta", "gp_pois_regr": "f", "model": "curve"}
COLUMNS = (
    "Problem | Side | Seconds | Least ESS | ESS/s | Converged | Worst mean, in sds "
    "| Worst sd ratio | Log evidence's error | Peak MB | Over NumPyro"
)


def peer_job(problem):
    """Return the name of the model's twin in `peers`, and its arguments, free of torch."""

    def plain(value):
        if isinstance(value, torch.nn.Module):
            return {key: plain(tensor) for key, tensor in value.state_dict().items()}
        return value.numpy() if isinstance(value, torch.Tensor) else value

    name = "hierarchy" if problem.model is hierarchy.model else problem.model.__name__
    steps = [published.RK4_STEPS] if problem.model is published.lotka_volterra else []
    return name, [*map(plain, problem.args), *steps]


def run(problem, *job):
    """Run a contestant in a fresh process, and add its ESS. Return None if it fails."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "job.pickle"
        path.write_bytes(pickle.dumps(job))
        command = [sys.executable, "-m", "benchmarks.posteriors.contestant", path]
        if subprocess.run(command, stdout=sys.stderr).returncode:
            return None
        result = pickle.loads(path.read_bytes())
    derived = DERIVED.get(problem.model.__name__)
    latents = az.convert_to_dataset({s: v for s, v in result["draws"].items() if s != derived})
    result["ess"] = cells(az.ess(latents, method="bulk")).min()
    result["rate"] = result["ess"] / result["seconds"]
    if "divergences" in result:
        result["converged"] = cells(az.rhat(latents)).max() <= 1.01 and not result["divergences"]
    return result


def cells(dataset):
    return np.concatenate([np.ravel(values) for values in dataset.values()])


def best_of_numpyro(problem, seed):
    job = ("numpyro", *peer_job(problem), seed)
    runs = [run(problem, *job, method) for method in ("sequential", "vectorized")]
    return max(filter(None, runs), key=lambda result: result["rate"], default=None)


def errors(problem, result):
    """Return the table's cells for the worst mean, the worst sd and the log evidence."""
    means, ratios, evidence = [], [], ""
    for site, (mean, sd) in problem.reference.items():
        draws = result["draws"][site].astype(float)
        means.extend(np.ravel(abs(draws.mean((0, 1)) - mean) / sd))
        ratios.extend(np.ravel(draws.std((0, 1)) / sd))
    if problem.log_evidence is not None and result.get("log_evidence") is not None:
        error = result["log_evidence"] - problem.log_evidence
        evidence = f"{error:+.2f} ± {result['log_evidence_stderr']:.2f}"
    if not means:
        return "", "", evidence
    return f"{np.max(means):.2f}", f"{ratios[np.abs(np.log(ratios)).argmax()]:.2f}", evidence


def line(name, side, problem, result, ratio):
    if result is None:
        return f"| {name} | {side} | failed |"
    divergences = f" ({result['divergences']} divergent)" if result.get("divergences") else ""
    row = (
        name,
        f"{side}, {result['method']}",
        f"{result['seconds']:.1f}",
        f"{result['ess']:.0f}",
        f"{result['rate']:.1f}",
        ("yes" if result["converged"] else "no") + divergences,
        *errors(problem, result),
        f"{result['megabytes']:.0f}" if result["megabytes"] else "",
        f"{ratio:.2f}" if ratio and side == "ours" else "",
    )
    return f"| {' | '.join(row)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds the published data and references")
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
    sides = ("ours", "numpyro")
    parser.add_argument("--sides", nargs="+", choices=sides, default=sides)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    print(f"| {COLUMNS} |\n" + "|---" * (COLUMNS.count("|") + 1) + "|", flush=True)
    ratios, seconds = {}, {}
    for name in args.only:
        problem = (hierarchy if name in hierarchy.NAMES else published).load(name, args.folder)
        results = {}
        if "ours" in args.sides:
            results["ours"] = run(problem, "ours", problem.model, problem.args, args.seed)
        if "numpyro" in args.sides and name not in OURS_ONLY:
            results["numpyro"] = best_of_numpyro(problem, args.seed)
        if ours := results.get("ours"):
            seconds[name] = ours["seconds"]
            if peer := results.get("numpyro"):
                ratios[name] = ours["rate"] / peer["rate"]
        for side, result in results.items():
            print(line(name, side, problem, result, ratios.get(name)), flush=True)
    if found := [ratios[name] for name in published.POSTERIORDB if name in ratios]:
        print(
            f"\nESS per second over NumPyro's: {statistics.geometric_mean(found):.2f}, the "
            f"geometric mean of {len(found)} of the {len(published.POSTERIORDB)} from posteriordb."
        )
    if {"hierarchy_300", "hierarchy_3000"} <= seconds.keys():
        growth = seconds["hierarchy_3000"] / seconds["hierarchy_300"]
        print(f"\n3000 subjects take {growth:.1f} times as long as 300.")


if __name__ == "__main__":
    main()
