"""Giving a table's DDPM its head start: warped and whitened units, and a mixture to correct."""

import torch
from torch import Tensor

from probgen.algorithms.tabular import mixtures, warps
from probgen.chains.chain import Chain
from probgen.chains.diffusion import DiffusionChain
from probgen.maths.mixture import Mixture, Parts
from probgen.maths.warp import interpolate
from probgen.space.codes import LABEL_SHARE
from probgen.space.rows import RowSpace

MOST_COLUMNS = 256
LEAST_ROWS = 20
MOST_ROWS = 100_000
WILD = 1000


def is_table(space: RowSpace) -> bool:
    """Whether rows are few enough real columns for a mixture to stand in for them."""
    return len(space.shape) == 1 and not space.likelihood.levels and space.shape[0] <= MOST_COLUMNS


def wants_start(chain: Chain) -> bool:
    return isinstance(chain, DiffusionChain) and chain.tabular


def wants_warps(chain: Chain) -> bool:
    """A VAE of a typed table gets warps too, but no whitening, which would tie its cells."""
    typed = chain.space.codes is not None and is_table(chain.space)
    return wants_start(chain) or (typed and chain.takes_regions and not chain.options["scale"])


def shape_units(chain: Chain, x: Tensor, held_out: Tensor) -> None:
    """Warp and whiten units that have just been set, from the rows x that will be trained on.

    Had the whitening seen the held-out rows, they would no longer show what new rows are like.
    """
    units, free = chain.space.units, _free(chain)
    if len(x := x[~x.isnan().any(1)]) < LEAST_ROWS:
        return
    standard, held = _prepared(chain, x), _prepared(chain, held_out)
    # A warp would close up the margins of labels, so it is shown their whole intervals.
    knots = warps.choose(_prepared(chain, x, label_share=1)[:, free])
    if knots is not None:
        line = torch.arange(knots.shape[-1], device="cpu").double().repeat(2, len(free), 1)
        line[:, free] = knots  # A constant column stays at 0.
        knots, standard, held = line, interpolate(standard, *line)[0], interpolate(held, *line)[0]
    if not wants_start(chain):
        return units.reshape(knots)
    matrix = _embedded(mixtures.whitening(standard[:, free]), free)
    # Except that none of them may be blown up, as one in an otherwise constant column would be.
    if (wild := ((held - standard.mean(0)) @ matrix).norm(dim=1) > WILD).any():
        matrix = _embedded(mixtures.whitening(torch.cat([standard, held[wild]])[:, free]), free)
    units.reshape(knots, standard.mean(0), matrix)


def fit_base(chain: Chain, x: Tensor) -> None:
    """Fit the mixture whose denoiser an untrained network is to correct."""
    assert isinstance(chain, DiffusionChain)
    units, free = chain.space.units, _free(chain)
    # A mixture that ignores the context would only be something for the network to undo.
    if len(x) < LEAST_ROWS or chain.contexts.width:
        return
    # Before whitening, which has seen these rows and so would mislead the cross-validation.
    codes = chain.space.codes
    labels = None if codes is None else _shuffled(x).cpu()[:, codes.labelled.cpu() & free]
    found = mixtures.stacked(_prepared(chain, x)[:, free], labels)
    means = found.means.new_zeros(len(found.means), len(free))
    means[:, free] = found.means
    parts = Parts(found.weights, means, _embedded(found.covariances, free))
    if len(units.whitening):
        parts = parts.mapped(units.whitening.cpu(), -(units.centre @ units.whitening).cpu())
    mixture = Mixture.of(*parts)
    # The chain sees nothing finer than its first step.
    finest = 2 * float(chain.schedule.betas[0].clamp(max=1e-4))
    chain.base.set(mixture._replace(variances=mixture.variances.clamp(min=finest)))


def _prepared(chain: Chain, x: Tensor, label_share: float = LABEL_SHARE) -> Tensor:
    """Return up to MOST_ROWS of the rows, warped, in a fixed random order on the CPU."""
    rows, generator = _shuffled(x).to(chain.like.device), torch.Generator().manual_seed(1)
    u = torch.rand(rows.shape, dtype=torch.float64, generator=generator, device="cpu")
    return chain.space.units.warped(chain.space.coded(rows, u.to(rows.device), label_share)).cpu()


def _shuffled(x: Tensor) -> Tensor:
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0), device="cpu")
    return x.detach()[order[:MOST_ROWS].to(x.device)]


def _free(chain: Chain) -> Tensor:
    return chain.space.units.scale.cpu() > 0


def _embedded(matrices: Tensor, free: Tensor) -> Tensor:
    """Extend matrices over the free columns with the identity over the constant ones."""
    whole = torch.eye(len(free), device="cpu").to(matrices).repeat(*matrices.shape[:-2], 1, 1)
    whole[..., free[:, None] & free] = matrices.flatten(-2)
    return whole
