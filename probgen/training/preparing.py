"""What `fit` settles before its first step."""

from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any

import torch
from pyro.infer import ELBO
from torch.utils.data import DataLoader

from probgen.chains.chain import Chain
from probgen.checks import check_int, one_of
from probgen.data.arrays import as_tensor, column_names
from probgen.runtime.distributed import ProcessGroup
from probgen.training.checkpoint import model_digest
from probgen.training.codecs import MAX_ROWS
from probgen.training.filling import MixtureImputer
from probgen.training.holdout import MAX_HELD_OUT
from probgen.training.objectives import (
    Objective,
    PyroObjective,
)
from probgen.training.recipe import Recipe
from probgen.training.sources import (
    ArraySource,
    Rows,
    Source,
    open_source,
)

IWAE_SAMPLES = 8
SUITED = {
    "noise": "a DDPM with fixed variances",
    "hybrid": 'a DDPM with variance="learned"',
    "iwae": "a VAE",
}


def choose_batch_size(
    model: Chain, recipe: Recipe, data: Any, given: int | None, processes: int
) -> int:
    """Return the rows in a step, over all the processes."""
    if isinstance(data, DataLoader):
        if given is not None:
            raise ValueError("A DataLoader has its own batch size. Leave batch_size= out.")
        given = data.batch_size and data.batch_size * processes
    if given is not None:
        return check_int("batch_size", given, processes)
    return processes * (64 if len(model.shape) == 3 else recipe.batch_size)


def hold_out(source: Source, validation: Any, limited: bool) -> tuple[Source, Source]:
    """Return the rows to train on and those to validate on, which may be the same."""
    if validation is not None and not isinstance(validation, Real):
        pair = isinstance(validation, tuple) and len(validation) == 2
        x, context = validation if pair else (validation, None)
        if source.chain.contexts.width and context is None and not isinstance(x, DataLoader):
            raise ValueError("This model is conditional, so pass validation=(x, context).")
        # The model may not know its columns yet, so take the data's.
        if source.columns and not source.chain.schema.columns and column_names(x):
            x = as_tensor(x, "validation", source.columns)
        if source.context_columns and not source.chain.contexts.columns and column_names(context):
            context = as_tensor(context, "context", source.context_columns)
        return source, open_source(source.chain, x, context, source.transform, "validation")
    share = None if validation is None else float(validation)
    if share is not None and not 0 <= share < 1:
        raise ValueError(
            f"validation must be rows, or a share from 0 to below 1, got {validation}."
        )
    train, held = source.split(share)
    if held is None and share != 0 and not limited:
        raise ValueError(
            "fit cannot hold out rows to tell when to stop: there are fewer than 10, they are all "
            "of one group, or the DataLoader has a sampler of its own. Pass validation=, or set "
            "steps=."
        )
    return train, held or train


def fill_gaps(train: Source, held: Source, deadline: float) -> None:
    """Complete a diffusion's rows, from a mixture that has seen only those to be trained on."""
    holed = [s for s in dict.fromkeys([train, held]) if isinstance(s, ArraySource) and s.gaps]
    if holed and not train.chain.takes_boxes:
        train.chain.check_takes_gaps("be trained on")
        sample, context = train.sample(MAX_ROWS)
        imputer = MixtureImputer(
            train.chain.codec, sample, context, single=False, deadline=deadline
        )
        for source in holed:
            source.fill(imputer)


def agree(processes: ProcessGroup, model: Chain, held_out: Rows) -> Rows:
    """Give every process the leader's weights and units, and return its rows to validate on."""
    if processes.size == 1:
        return held_out
    if len(set(processes.gather(model_digest(model)))) > 1:
        raise ValueError(
            "The processes have different models. Build each from the same options and the whole "
            "data, which fit shards. To train them separately, pass distributed=False."
        )
    model.load_state_dict(
        processes.on_rank_zero(lambda: {k: v.cpu() for k, v in model.state_dict().items()})
    )
    x, context = held_out
    return processes.on_rank_zero(lambda: (x.cpu(), None if context is None else context.cpu()))


def choose_objective(
    model: Chain, recipe: Recipe, name: str, samples: int | None, loss: Any, bfloat16: bool
) -> tuple[int, Callable[[], Objective]]:
    """Check these options of `fit`. Return the draws a row, and what builds the objective."""
    one_of("objective", name, ("elbo", *SUITED))
    if name not in recipe.objectives:
        raise ValueError(f'objective="{name}" is for {SUITED[name]}. Use the default, "elbo".')
    if loss is not None and not isinstance(loss, ELBO):
        raise ValueError(f"loss must be a Pyro ELBO, such as Trace_ELBO(), got {loss!r}.")
    if loss is not None and (name != "elbo" or samples not in (None, 1)):
        raise ValueError(
            "loss= replaces objective= and samples=, so leave those out. For several samples, "
            "give the ELBO num_particles=."
        )
    if not any(p.requires_grad for p in model.parameters()):
        raise ValueError("The model has no weights to train. Unfreeze some, or use an nn.Module.")
    if loss is not None:
        return 1, partial(PyroObjective, model, loss)
    if samples is None:
        samples = IWAE_SAMPLES if name == "iwae" else recipe.samples
    samples = check_int("samples", samples)
    return samples, partial(recipe.objectives[name], model, name, samples, bfloat16)


def loss_offsets(goal: Objective, train: Source, held_out: Rows) -> tuple[float, float]:
    """Return minus the mean log Jacobian of the training rows, and of the held-out ones."""
    if not goal.in_nats:
        return 0.0, 0.0
    codec = goal.chain.codec

    def offset(x: torch.Tensor) -> float:
        gains = goal.chain.cells(x, 0.5).log_jacobian
        return -float(gains[gains.isfinite()].mean().nan_to_num(0))

    if not goal.internal:  # Pyro's loss is in the data's units already.
        return 0.0, offset(held_out[0])
    varies = not codec.warp.is_identity or codec.codes or train.gaps
    held = offset(held_out[0])
    return offset(train.gather(MAX_HELD_OUT)[0]) if varies else held, held
