"""One timed run, in a process of its own: it reads a pickled job and puts the result in its place.

Each side imports only its own libraries, so that the peak memory is its own.
"""

import pickle
import sys
import time
from pathlib import Path

import numpy as np

CHAINS, DRAWS = 4, 1000


def ours(model, args, seed):
    from probgen import posterior

    start = time.perf_counter()
    fit = posterior(model, *args, chains=CHAINS, draws=DRAWS, seed=seed, progress=False).posterior
    return {
        "seconds": time.perf_counter() - start,
        "draws": {site: fit[site].to_numpy() for site in fit},
        "converged": bool(fit.attrs["converged"]),
        "method": fit.attrs["inference_method"],
        "log_evidence": fit.attrs.get("log_evidence"),
        "log_evidence_stderr": fit.attrs.get("log_evidence_stderr"),
    }


def numpyro(model, args, seed, chain_method):
    import jax
    from numpyro.infer import MCMC, NUTS

    from benchmarks.posteriors import peers

    jax.config.update("jax_enable_x64", model in peers.FLOAT64)
    args = jax.tree.map(lambda a: jax.numpy.asarray(a) if isinstance(a, np.ndarray) else a, args)
    start = time.perf_counter()
    mcmc = MCMC(
        NUTS(getattr(peers, model), **peers.OPTIONS.get(model, {})),
        num_warmup=1000,
        num_samples=DRAWS,
        num_chains=CHAINS,
        chain_method=chain_method,
        progress_bar=False,
    )
    mcmc.run(jax.random.key(seed), *args)
    draws = jax.block_until_ready(mcmc.get_samples(group_by_chain=True))
    return {
        "seconds": time.perf_counter() - start,
        "draws": {site: np.asarray(values) for site, values in draws.items()},
        "divergences": int(mcmc.get_extra_fields()["diverging"].sum()),
        "method": chain_method,
    }


def peak_megabytes():
    """Return the process's peak memory, on Linux. getrusage would count the parent's too."""
    status = Path("/proc/self/status")
    return int(status.read_text().split("VmHWM:")[1].split()[0]) / 1e3 if status.exists() else None


if __name__ == "__main__":
    path = Path(sys.argv[1])
    side, *job = pickle.loads(path.read_bytes())
    result = {"ours": ours, "numpyro": numpyro}[side](*job)
    path.write_bytes(pickle.dumps(result | {"megabytes": peak_megabytes()}))
