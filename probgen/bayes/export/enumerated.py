"""Drawing the discrete latents that a fit has summed out, by the Pyro enumeration that it used."""

from collections.abc import Callable

import torch
from pyro import poutine
from pyro.infer import TraceEnum_ELBO, config_enumerate, infer_discrete
from torch import Tensor

from probgen.bayes.model.program import Program
from probgen.bayes.model.tape import Values


def completed(program: Program, latents: Values, missing: list[str]) -> Values:
    """Return draws of the missing sites, given draws (chains, draws, ...) of all the others."""

    def draw(model: Callable[[], None]) -> Values:
        drawn = infer_discrete(model, first_available_dim=-1 - _plate_dims(program))
        nodes = poutine.trace(drawn).get_trace().nodes
        return {
            name: nodes[name]["value"].reshape(program.sites[name].value.shape) for name in missing
        }

    return _map_draws(program, latents, draw)


def log_marginal(program: Program, latents: Values) -> Tensor:
    """Return the model's log density at each draw, with the other latents summed out."""
    elbo = TraceEnum_ELBO(max_plate_nesting=_plate_dims(program), strict_enumeration_warning=False)

    def density(model: Callable[[], None]) -> Values:
        return {"": torch.tensor(-elbo.loss(model, lambda: None), dtype=torch.float64)}

    return _map_draws(program, latents, density)[""]


def _map_draws(program: Program, latents: Values, function: Callable[[Callable], Values]) -> Values:
    shape, outputs = next(iter(latents.values())).shape[:2], []
    with torch.no_grad(), poutine.block():
        for i in range(shape.numel()):
            draw = {name: v.flatten(0, 1)[i] for name, v in latents.items()}
            outputs.append(function(config_enumerate(poutine.condition(program.call, draw))))
    return {
        name: torch.stack([output[name] for output in outputs]).unflatten(0, shape)
        for name in outputs[0]
    }


def _plate_dims(program: Program) -> int:
    return -min((dim for site in program.sites.values() for dim in site.plates), default=0)
