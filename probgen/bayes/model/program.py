"""A user's Pyro model with its arguments, as a function of the values of its sites."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from probgen.bayes.model import coordinates, placement
from probgen.bayes.model.rewrites import native, rewritten
from probgen.bayes.model.sites import Site
from probgen.bayes.model.tape import Values
from probgen.chains.chain import Chain
from probgen.seeding import seeded

# Returns a site's value, or None to leave it to Pyro.
Chooser = Callable[[Site], Tensor | None]


class Program:
    """A model, and what one run of it showed.

    Attributes:
        sites: Those of that run, by name.
        dtypes: The precision that each has when the model is left to itself.
        device: Where the model has tensors, if that is not just the CPU.
        data: Values that take the place of the observations among the arguments.
    """

    def __init__(
        self, model: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any] | None
    ) -> None:
        if not callable(model) or isinstance(model, Chain):
            raise ValueError(
                "The first argument must be a Pyro model: a function that calls pyro.sample, and "
                f"perhaps a trained model's prior(name). Got {type(model).__name__}."
            )
        self.call = lambda: model(*args, **(kwargs or {}))
        self.data: Values = {}
        plain = _Recorder(_any_value, {})
        # It may fail, as when a matrix is singular in float32 alone.
        with placement.MoveToDevice().active() as device_mode, suppress(RuntimeError):
            self._run(plain)
        values = [getattr(site, "value", None) for site in plain.sites.values()]
        self.device = device_mode.device or placement.device_of(values)
        with placement.model_device(self.device), rewritten():
            self.sites = self._run(_Recorder(_any_value, {}))
            for site in self.of("observed"):
                _check_observation(site)
        self.dtypes = {
            name: getattr(plain.sites.get(name), "value", _in_default_dtype(site.value)).dtype
            for name, site in self.sites.items()
        }

    def of(self, *kinds: str) -> list[Site]:
        return [site for site in self.sites.values() if site.kind in kinds]

    def run(self, choose: Chooser) -> dict[str, Site]:
        """Run the model once, and return its sites in the order of the first run."""

        def checked(site: Site) -> Tensor | None:
            first = self.sites.get(site.name)
            if first is None or _shape(first) != _shape(site):
                raise _varying(site.name)
            return choose(site)

        sites = self._run(_Recorder(checked, self.data))
        if missing := self.sites.keys() - sites.keys():
            raise _varying(min(missing))
        return {name: sites[name] for name in self.sites}

    def any_run(self) -> dict[str, Site]:
        """Run the model at fresh values of its latents."""
        return self.run(_any_value)

    def _run(self, recorder: _Recorder) -> dict[str, Site]:
        with poutine.block(), recorder:
            self.call()
        return recorder.sites


@contextmanager
def seeded_program(
    model: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None,
    seed: int | None,
) -> Iterator[Program]:
    """Open a program under a seed. Only running it would show its device, so that covers CUDA."""
    device = torch.device("cuda") if torch.cuda.is_initialized() else None
    # Without Pyro's checks, a value outside a support has no density, and raises nothing.
    with seeded(seed, device), pyro.validation_enabled(False):
        program = Program(model, args, kwargs)
        with placement.model_device(program.device):
            yield program


class _Recorder(Messenger):
    def __init__(self, choose: Chooser, data: Values) -> None:
        self.choose, self.data = choose, data
        self.sites: dict[str, Site] = {}

    def _pyro_sample(self, message: Any) -> None:
        name = message["name"]
        if site_is_subsample(message):
            size, taken = message["fn"].size, message["fn"].subsample_size
            if taken is not None and taken < size and message["value"] is None:
                raise ValueError(
                    f"The plate {name!r} subsamples, so the model's density is random. Leave "
                    "subsample_size= out for this call."
                )
            return
        if name in self.sites:
            raise ValueError(f"The model has two sites named {name!r}. Give each its own name.")
        site = self.sites[name] = Site(message)
        if message["value"] is not None:
            site.value = self.data.get(name, message["value"])
            if not isinstance(site.value, Tensor):
                raise ValueError(
                    f"The value observed at {name!r} is a {type(site.value).__name__}, but Pyro "
                    "needs a tensor. Pass it through torch.tensor."
                )
            message["value"] = site.value
        if site.kind in ("latent", "observed") and (value := self.choose(site)) is not None:
            message["value"] = value

    def _pyro_post_sample(self, message: Any) -> None:
        if not site_is_subsample(message):
            self.sites[message["name"]].value = placement.to_model_device(message["value"])

    def _pyro_generate(self, message: Any) -> None:
        with native():
            message["value"] = message["fn"](*message["args"], **message["kwargs"])


def _any_value(site: Site) -> Tensor | None:
    """Draw a latent, even one whose prior has no sampler."""
    if site.kind != "latent" or site.discrete:
        return None
    return coordinates.constrain(site, coordinates.draw(site))


def _in_default_dtype(value: Tensor) -> Tensor:
    return value.to(torch.get_default_dtype()) if value.is_floating_point() else value


def _shape(site: Site) -> tuple[Any, ...]:
    return site.kind, site.fn.batch_shape, site.fn.event_shape


def _varying(name: str) -> ValueError:
    return ValueError(
        f"The site {name!r} comes, goes or changes shape from one run of the model to the next. "
        "Sample it in every run, with one shape, and use torch.where to choose between values."
    )


def _check_observation(site: Site) -> None:
    mask, bad = site.cell_mask(), ~site.value.isfinite()
    if mask is not None:
        bad = bad & mask.reshape(mask.shape + (1,) * len(site.base.event_shape))
    if bad.any():
        raise ValueError(
            f"The observations at the site {site.name!r} hold NaN or infinite values. Leave those "
            "out, or hide them with the distribution's mask(~y.isnan())."
        )
    dist_shape, value_shape = site.fn.batch_shape + site.fn.event_shape, site.value.shape
    try:
        broadcast_size = torch.broadcast_shapes(dist_shape, value_shape).numel()
    except RuntimeError:
        broadcast_size = None
    # As (n, 1) against (n,) does, which would count every observation n times.
    padded = (1,) * len(dist_shape) + value_shape
    dims = range(-len(dist_shape), -len(site.fn.event_shape))
    stray = any(
        dist_shape[d] > padded[d] and d + len(site.fn.event_shape) not in site.plates for d in dims
    )
    if (
        broadcast_size is None
        or broadcast_size > max(dist_shape.numel(), value_shape.numel())
        or (stray and value_shape.numel() > 1)
    ):
        raise ValueError(
            f"The site {site.name!r} has a distribution of shape {tuple(dist_shape)} and "
            f"observations of shape {tuple(value_shape)}. Reshape one of them, so that they "
            "line up."
        )
