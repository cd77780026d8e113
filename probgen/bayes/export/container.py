"""Building ArviZ's container, an xarray `DataTree`."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xarray
from torch import Tensor

from probgen.bayes.model.program import Program
from probgen.bayes.model.sites import Site
from probgen.bayes.model.tape import Values

Coords = Mapping[str, Any] | None
Dims = Mapping[str, Sequence[str]] | None


class ByGroup(NamedTuple):
    """The log-likelihood of each group's data, with its own latents integrated out."""

    sites: list[str]
    plate: str
    groups: Tensor  # The indices of those that have data.
    values: Tensor  # Shape (chains, draws, groups). The draws may be thinned.
    by_observation: Tensor | None  # If each has one observation, the group of each.
    pointwise: bool  # Whether it takes the place of the sites' own log-likelihoods.
    stderr: float


class Labels:
    """Names the dims of a program's sites after their plates and columns, or as the user asks.

    Attributes:
        observation_masks: For each partly masked site, which observations are not masked.
    """

    def __init__(self, program: Program, coords: Coords, dims: Dims) -> None:
        self.program, self.coords, self.dims = program, dict(coords or {}), dict(dims or {})
        self.observation_masks: Values = {}
        sites = program.of("latent", "deterministic", "observed")
        if unknown := set(self.dims) - {site.name for site in sites}:
            raise ValueError(f"dims names {min(unknown)!r}, which is no site of the model.")
        # Now, rather than after the work is done.
        self.dataset({site.name: site.value for site in sites}, ())

    def dataset(self, values: Values, leading: tuple[str, ...] = ("chain", "draw")) -> Any:
        arrays, coords = {}, {}
        for name, value in values.items():
            site = self.program.sites.get(name) or self.program.sites[name.partition("+")[0]]
            if "/" in name:
                raise ValueError(f'ArviZ cannot store the site {name!r}. Write "." for its "/".')
            if (mask := self.observation_masks.get(name)) is not None:
                value = value[(slice(None),) * len(leading) + (mask,)]
                events = [f"{name}_dim_{i}" for i in range(1, value.ndim - len(leading))]
                arrays[name] = ((*leading, f"{name}_unmasked", *events), value.cpu().numpy())
                coords[f"{name}_unmasked"] = mask.flatten().nonzero()[:, 0].cpu().numpy()
                continue
            names = self._names(site, value, len(leading))
            # Pyro pads with dims of length 1 for the plates that a site is not in.
            unpadded = [i for i, dim in enumerate(names, len(leading)) if dim is not None]
            array = value.detach().cpu().numpy()
            array = array.reshape(
                [*array.shape[: len(leading)], *(array.shape[i] for i in unpadded)]
            )
            dims = [dim for dim in names if dim is not None]
            if columns := site.infer.get("columns"):
                dims[-1] = f"{name}_column"
            given = list(self.dims.get(name, ()))
            dims[: len(given)] = given[: len(dims)]
            if columns:
                coords[dims[-1]] = np.array(columns)
            arrays[name] = ((*leading, *dims), array)
        sizes = xarray.Dataset(arrays).sizes
        coords = {str(dim): np.arange(size) for dim, size in sizes.items()} | coords
        coords |= {dim: np.asarray(labels) for dim, labels in self.coords.items() if dim in sizes}
        return xarray.Dataset(arrays, coords)

    def by_group(self, likelihood: ByGroup, draws: int) -> Any:
        """Return the dataset of the groups' log-likelihoods, for chains of this many draws."""
        dim, groups = self._dim(likelihood.plate), likelihood.groups.cpu().numpy()
        stride = -(-draws // likelihood.values.shape[1])
        coords = {
            "chain": np.arange(len(likelihood.values)),
            "draw": stride * np.arange(likelihood.values.shape[1]),
            dim: np.asarray(self.coords[dim])[groups] if dim in self.coords else groups,
        }
        return xarray.Dataset(
            {"+".join(likelihood.sites): (tuple(coords), likelihood.values.cpu().numpy())}, coords
        )

    def _names(self, site: Site, value: Tensor, leading: int) -> list[str | None]:
        shape = value.shape[leading:]
        batch = min(len(shape), site.value.ndim - len(site.fn.event_shape))
        # pyro.deterministic takes the plates' dims for event dims, unless it is told otherwise.
        if site.kind == "deterministic" and batch == 0 and site.plates:
            sizes = site.fn.batch_shape
            batch = len(sizes) if shape[: len(sizes)] == sizes else 0
        names: list[str | None] = []
        for i, size in enumerate(shape):
            plate = site.plates.get(i - batch) if i < batch else None
            if plate is not None and size == site.fn.batch_shape[i - batch]:
                names.append(self._dim(plate))
            elif i < batch and size == 1 and site.plates:
                names.append(None)
            else:
                names.append(f"{site.name}_dim_{sum(name is not None for name in names)}")
        return names

    def _dim(self, plate: str) -> str:
        taken = plate in self.program.sites or plate in ("chain", "draw")
        return f"{plate}_plate" if taken else plate


def build(
    labels: Labels,
    draws: dict[str, Values],
    stats: dict[str, Tensor],
    attrs: dict[str, Any],
    by_group: ByGroup | None = None,
) -> Any:
    """Return the container. `stats` have shape (chains,) or (chains, draws)."""
    groups = {group: labels.dataset(values) for group, values in draws.items() if values}
    if by_group is not None:
        dataset = labels.by_group(by_group, groups["posterior"].sizes["draw"])
        groups["group_log_likelihood"] = dataset
        if by_group.pointwise and by_group.by_observation is None:
            groups["log_likelihood"] = dataset.merge(groups.get("log_likelihood", {}))
    next(iter(groups.values())).attrs.update(inference_library="probgen", **attrs)
    if stats:
        arrays = {k: (("chain", "draw")[: v.ndim], v.cpu().numpy()) for k, v in stats.items()}
        coords = {dim: groups["posterior"][dim] for dim in ("chain", "draw")}
        groups["sample_stats"] = xarray.Dataset(arrays, coords, dict(groups["posterior"].attrs))
    if "posterior" in groups and (observed := labels.program.of("observed")):
        values = {
            s.name: s.expanded() if s.name in labels.observation_masks else s.value
            for s in observed
        }
        groups["observed_data"] = labels.dataset(values, ())
    return xarray.DataTree.from_dict(groups)
