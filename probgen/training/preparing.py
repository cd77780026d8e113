"""What `fit` settles before its first step."""

import math
from numbers import Real
from typing import Any

import torch
from torch.utils.data import DataLoader

from probgen.chains.chain import Chain
from probgen.checks import check_int
from probgen.data.arrays import as_tensor, column_names
from probgen.maths.gaussian import LinearGaussian
from probgen.runtime.distributed import ProcessGroup
from probgen.tabular import setup
from probgen.training.checkpoint import model_digest
from probgen.training.denoising import StepObjective
from probgen.training.filling import MixtureImputer
from probgen.training.holdout import MAX_HELD_OUT
from probgen.training.objectives import (
    Objective,
    PyroObjective,
    WeightedObjective,
)
from probgen.training.sources import (
    ArraySource,
    Rows,
    Source,
    open_source,
)


def choose_batch_size(model: Chain, data: Any, given: int | None, processes: int) -> int:
    """Return the rows in a step, over all the processes."""
    if isinstance(data, DataLoader):
        if given is not None:
            raise ValueError("A DataLoader has its own batch size. Leave batch_size= out.")
        given = data.batch_size and data.batch_size * processes
    if given is not None:
        return check_int("batch_size", given, processes)
    if len(model.shape) == 3:
        return 64 * processes
    # A diffusion's gradient, from one step per row, is far noisier than a VAE's.
    return processes * (256 if model.samples_levels and not model.tabular else 128)


def hold_out(source: Source, validation: Any, limited: bool) -> tuple[Source, Source]:
    """Return the rows to train on and those to validate on, which may be the same."""
    if validation is not None and not isinstance(validation, Real):
        pair = isinstance(validation, tuple) and len(validation) == 2
        x, context = validation if pair else (validation, None)
        if source.chain.contexts.width and context is None and not isinstance(x, DataLoader):
            raise ValueError("This model is conditional, so pass validation=(x, context).")
        # The model may not know its columns yet, so take the data's.
        if source.columns and not source.chain.space.columns and column_names(x):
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


def fill_gaps(train: Source, held: Source, *, quickly: bool = False) -> None:
    """Complete a diffusion's rows, from a mixture that has seen only those to be trained on.

    Args:
        quickly: One Gaussian will do.
    """
    holed = [s for s in dict.fromkeys([train, held]) if isinstance(s, ArraySource) and s.gaps]
    if holed and not train.chain.takes_regions:
        imputer = MixtureImputer(train.chain, *train.sample(setup.MAX_ROWS), single=quickly)
        for source in holed:
            source.fill(imputer)


def set_up(model: Chain, data: Any, context: Any) -> None:
    """Give a model all that `from_data` does: its units, from rows that it need not yet take."""
    source = ArraySource(model, data, context, None, "data", checked=False)
    set_units(model, source)
    if setup.wants_warps(model):
        train, held = source.split(None)
        fill_gaps(train, held or train, quickly=model.fits_by_em)
        rows = train.sample(setup.MAX_ROWS)[0]
        setup.shape_units(model, rows, held.gather()[0] if held else rows.x[:0])


def set_units(model: Chain, source: Source, *, anew: bool = False) -> bool:
    """Standardise the rows and the contexts, if need be. Returns whether the rows needed it."""
    if unset := anew or not model.space.units.is_set:
        model.space.learn((x for x, _ in source.once()), source.columns or model.space.columns)
    contexts = model.contexts
    if contexts.units is not None and (anew or not contexts.units.is_set):
        contexts.learn((c for _, c in source.once()), source.context_columns or contexts.columns)
        given = source.sample(
            setup.MAX_SCREENED // max(contexts.width, math.prod(model.shape)) + 1
        )[1]
        assert given is not None
        setup.tame_context(model, given)
    return unset


def learn_from_data(
    model: Chain,
    source: Source,
    train: Source,
    held_out: torch.Tensor,
    *,
    designed: bool,
    deadline: float,
) -> LinearGaussian | None:
    """Set whatever units are not yet set, and give a table's DDPM its mixture.

    Args:
        designed: Whether there are weights or groups, which `from_data` knew nothing of.

    Returns:
        The rows' Gaussian, if the model's weights can hold one.
    """
    unset = set_units(model, source, anew=designed)
    if setup.wants_warps(model):
        rows, context = train.sample(setup.MAX_ROWS)
        if unset:
            setup.shape_units(model, rows, held_out)
        roomy = setup.suits_mixture(model.space, model.contexts)
        if model.tabular and roomy and len(rows.x) >= setup.MIN_ROWS:
            setup.fit_base(model, rows, context, of_boxes=False, deadline=deadline)
    if setup.wants_gaussian(model) and (most := setup.gaussian_rows(model, train.rows, train.gaps)):
        return setup.fit_gaussian(model, *train.sample(most))
    return None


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


def choose_objective(model: Chain, name: str, samples: int, loss: Any, bfloat16: bool) -> Objective:
    if loss is not None:
        return PyroObjective(model, loss)
    if model.samples_levels:
        return StepObjective(model, name, samples)
    return (WeightedObjective if name == "iwae" else Objective)(model, name, samples, bfloat16)


def loss_offsets(goal: Objective, train: Source, held_out: Rows) -> tuple[float, float]:
    """Return minus the mean log Jacobian of the training rows, and of the held-out ones."""
    if not goal.in_nats:
        return 0.0, 0.0
    space = goal.chain.space

    def offset(x: torch.Tensor) -> float:
        x = x.to(goal.chain.like.device)
        gain = space.log_jacobian(
            x, None if goal.chain.takes_regions or not space.intervals else 0.5
        )
        return -gain if isinstance(gain, float) else -float(gain.mean())

    if not goal.internal:  # Pyro's loss is in the data's units already.
        return 0.0, offset(held_out[0])
    varies = len(space.units.knots) or space.codes or train.gaps
    return offset(train.gather(MAX_HELD_OUT)[0] if varies else held_out[0][:1]), offset(held_out[0])
