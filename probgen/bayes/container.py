"""Building ArviZ's container: an `InferenceData` before 1.0, and an xarray `DataTree` since."""

from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any

import numpy as np
import xarray
from torch import Tensor

from probgen.bayes.program import Program, Values
from probgen.bayes.sites import Site

Coords = Mapping[str, Any] | None
Dims = Mapping[str, Sequence[str]] | None


class Labels:
    """Names the dims of a program's sites after their plates and columns, or as the user asks."""

    def __init__(self, program: Program, coords: Coords, dims: Dims) -> None:
        self.program, self.coords, self.dims = program, dict(coords or {}), dict(dims or {})
        sites = program.of("latent", "deterministic", "observed")
        if unknown := set(self.dims) - {site.name for site in sites}:
            raise ValueError(f"dims names {min(unknown)!r}, which is no site of the model.")
        # Now, rather than after the work is done.
        self.dataset({site.name: site.value for site in sites}, ())

    def dataset(
        self, values: Values, leading: tuple[str, ...] = ("chain", "draw"), *, thinned: bool = False
    ) -> Any:
        arrays, coords = {}, {}
        for name, value in values.items():
            site = self.program.sites[name]
            if "/" in name:
                raise ValueError(f'ArviZ cannot store the site {name!r}. Write "." for its "/".')
            if thinned and site.counted() is not None:
                arrays[name] = ((*leading, f"{name}_unmasked"), value.cpu().numpy())
                continue
            names = self._names(site, value, len(leading))
            # Pyro pads with dims of length 1 for the plates that a site is not in.
            kept = [i for i, dim in enumerate(names, len(leading)) if dim is not None]
            array = value.detach().cpu().numpy()
            array = array.reshape([*array.shape[: len(leading)], *(array.shape[i] for i in kept)])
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
                names.append(f"{plate}_plate" if self._taken(plate) else plate)
            elif i < batch and size == 1 and site.plates:
                names.append(None)
            else:
                names.append(f"{site.name}_dim_{sum(name is not None for name in names)}")
        return names

    def _taken(self, name: str) -> bool:
        return name in self.program.sites or name in ("chain", "draw")


def build(
    labels: Labels, draws: dict[str, Values], stats: dict[str, Tensor], attrs: dict[str, Any]
) -> Any:
    """Return the container. `stats` have shape (chains,) or (chains, draws)."""
    groups = {
        group: labels.dataset(values, thinned=group == "log_likelihood")
        for group, values in draws.items()
        if values
    }
    next(iter(groups.values())).attrs.update(inference_library="probgen", **attrs)
    if stats:
        arrays = {k: (("chain", "draw")[: v.ndim], v.cpu().numpy()) for k, v in stats.items()}
        coords = {dim: groups["posterior"][dim] for dim in ("chain", "draw")}
        groups["sample_stats"] = xarray.Dataset(arrays, coords, dict(groups["posterior"].attrs))
    if "posterior" in groups and (observed := labels.program.of("observed")):
        groups["observed_data"] = labels.dataset({site.name: site.value for site in observed}, ())
    if int(version("arviz").partition(".")[0]) >= 1:
        return xarray.DataTree.from_dict(groups)
    import arviz

    return arviz.InferenceData(**groups)
