"""Rank-normalised R-hat, and bulk and tail effective sample sizes (Vehtari et al., 2021).

They equal ArviZ's, with the tails at 5% and 95%, but take many cells at once, in memory that is
linear in the draws.
"""

import math
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from scipy import fft, special

from probgen.bayes.model.tape import Values
from probgen.runtime.chunks import pieces

MAX_R_HAT = 1.01
MIN_ESS = 400  # Over all chains.
MIN_ESS_PER_CHAIN = 100
MAX_CELLS = 1 << 17  # In one chunk.


class Diagnostics(NamedTuple):
    """The largest R-hat and the smallest ESS over all cells."""

    r_hat: float
    ess_bulk: float
    ess_tail: float
    worst: str  # The variable that is furthest from the thresholds.
    chains: int

    @property
    def min_ess(self) -> int:
        return max(MIN_ESS, MIN_ESS_PER_CHAIN * self.chains)

    @property
    def shortfall(self) -> float:
        """About how many times longer the chains must be to pass. They pass at 1 or less."""
        ess = min(self.ess_bulk, self.ess_tail)
        return max((self.r_hat - 1) / (MAX_R_HAT - 1), self.min_ess / ess)

    def too_few_draws(self, draws: int) -> bool:
        """Whether this total of draws is too small to pass, even if they are independent."""
        return draws < 2 * self.min_ess


def diagnose(values: Values) -> Diagnostics:
    """Diagnose draws of shape (chains, draws, ...). Cells that are not all finite are left out."""
    chains, draws = next(iter(values.values())).shape[:2]
    per_chunk = [Diagnostics(1.0, math.inf, math.inf, "", chains)]
    if draws < 4:
        return Diagnostics(math.inf, 1.0, 1.0, next(iter(values)), chains)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # NumPy releases the GIL.
        for name, value in values.items():
            columns = value.reshape(chains, draws, -1).cpu().numpy()
            chunks = pieces(columns.shape[2], max(1, MAX_CELLS // (chains * draws)))
            for r_hat, bulk, tail in pool.map(by_cell, (columns[..., chunk] for chunk in chunks)):
                if len(r_hat):
                    worst = float(r_hat.max()), float(bulk.min()), float(tail.min())
                    per_chunk.append(Diagnostics(*worst, name, chains))
    r_hats, *sizes = list(zip(*per_chunk, strict=True))[:3]
    bulk_ess, tail_ess = (min(ess) if len(per_chunk) > 1 else chains * draws for ess in sizes)
    name = max(per_chunk, key=lambda diagnostics: diagnostics.shortfall).worst
    return Diagnostics(max(r_hats), bulk_ess, tail_ess, name, chains)


def by_cell(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return R-hat, bulk ESS and tail ESS for the cells of (chains, draws, cells) that vary."""
    x = np.ascontiguousarray(draws.transpose(2, 0, 1), np.result_type(draws.dtype, np.float32))
    low, high = x.min((1, 2)), x.max((1, 2))
    x = x[np.isfinite(low) & np.isfinite(high) & (low < high)]
    if not len(x):
        return (np.empty(0),) * 3
    ordered = np.sort(x.reshape(len(x), -1)).astype(float)
    x = _split_chains(x)
    bulk = _rank_normalise(x)
    median = np.median(ordered if ordered.size == x.size else x.reshape(len(x), -1), 1)
    folded = _rank_normalise(np.abs(x - median[:, None, None]))
    quantiles = (_quantile(ordered, p)[:, None, None] for p in (0.05, 0.95))
    tail = np.minimum(*(effective_size((x <= q).astype(np.float32)) for q in quantiles))
    return np.fmax(r_hat(bulk), r_hat(folded)), effective_size(bulk), tail


def r_hat(x: np.ndarray) -> np.ndarray:
    """Return the classic R-hat of each cell of (cells, chains, draws), with no splitting."""
    n, within = x.shape[2], x.var(2, ddof=1).mean(1)
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.sqrt((n - 1) / n + x.mean(2).var(1, ddof=1) / within)


def effective_size(x: np.ndarray) -> np.ndarray:
    """Return the ESS of each cell of (cells, chains, draws), by Geyer's monotone sequence."""
    (cells, chains, n), means = x.shape, x.mean(2, keepdims=True)
    size = fft.next_fast_len(2 * n, real=True)
    spectrum = fft.rfft(x - means, size).view(x.dtype)
    power = np.einsum("ijk,ijk->ik", spectrum, spectrum).reshape(cells, -1, 2).sum(2)
    autocovariance = fft.irfft(power.astype(float), size)[:, :n] / (chains * n)
    var_plus = autocovariance[:, :1] + (means.var(1, ddof=1) if chains > 1 else 0)
    constant = var_plus[:, 0] <= 0
    var_plus[constant] = 1
    rho = 1 - (autocovariance[:, :1] * n / (n - 1) - autocovariance) / var_plus
    rho[:, 0] = 1
    pairs = rho[:, : 2 * max(1, (n - 1) // 2)].reshape(cells, -1, 2)
    pair_sums, rows = pairs.sum(2), np.arange(cells)
    ends = pair_sums <= 0
    ends[:, -1] = True
    last = ends.argmax(1)
    monotone = np.minimum.accumulate(pair_sums, 1) * (np.arange(pair_sums.shape[1]) < last[:, None])
    extra = pairs[rows, last, 0]
    tau = 2 * monotone.sum(1) - 1 + np.where(pair_sums[rows, last] >= 0, extra, extra.clip(0))
    return chains * n / np.where(constant, 1, tau.clip(1 / math.log10(chains * n)))


def _split_chains(x: np.ndarray) -> np.ndarray:
    half = x.shape[2] // 2
    if x.shape[2] % 2:
        x = np.delete(x, half, 2)
    return x.reshape(len(x), -1, half)


def _quantile(ordered: np.ndarray, p: float) -> np.ndarray:
    below, fraction = divmod(p * (ordered.shape[1] - 1), 1)
    return ordered[:, int(below)] + fraction * (ordered[:, int(below) + 1] - ordered[:, int(below)])


def _rank_normalise(x: np.ndarray) -> np.ndarray:
    """Rank-normalise each cell. Ties get their average rank."""
    n = x[0].size
    order = (x.reshape(-1, n).argsort() + n * np.arange(len(x))[:, None]).ravel()
    ordered = x.ravel()[order]
    starts_run = np.ones(x.size + 1, bool)
    np.not_equal(ordered[1:], ordered[:-1], out=starts_run[1:-1])
    starts_run[::n] = True
    edges = np.flatnonzero(starts_run)
    run_lengths = np.diff(edges)
    scores = np.empty(x.size, np.float32)
    scores[order] = np.repeat(_score_table(n)[2 * (edges[:-1] % n) + run_lengths], run_lengths)
    return scores.reshape(x.shape)


@lru_cache(maxsize=4)
def _score_table(n: int) -> np.ndarray:
    """Return the normal score of each rank (i + 1) / 2, with Blom's offset."""
    return special.ndtri(((np.arange(2 * n) + 1) / 2 - 3 / 8) / (n + 1 / 4)).astype(np.float32)
