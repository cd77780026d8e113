"""What some data say about any model of them."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from probgen.chains.chain import Chain
from probgen.data.arrays import as_frame, as_tensor, column_names, in_pieces
from probgen.data.context import infer_options, infer_table, width_of
from probgen.data.schema import integer_table, suits_table
from probgen.data.table import Table


class Blueprint(NamedTuple):
    shape: tuple[int, ...]
    table: Table | None
    columns: list[str | int] | None
    given: Table | None  # The context's.
    options: dict[str, Any]

    @classmethod
    def of(cls, data: Any, context: Any, types: Any, options: dict[str, Any], groups: Any) -> Self:
        options = {name: value for name, value in options.items() if value is not None}
        table, given = _tables(data, context, types, options, groups)
        if given is not None:
            options["context_dim"] = width_of(given)
        elif context is not None and not (options.get("classes") or options.get("context_dim")):
            options |= infer_options(context)
        if table is not None:
            return cls((len(table.columns),), table, table.names, given, options)
        shape = _row_shape(data)
        if column_names(data) is None and not {"likelihood", "levels", "scale"} & options.keys():
            pixels = {} if suits_table(shape) else _likelihood_of_pixels(data)
            table, options = None if pixels else integer_table(data, groups), options | pixels
        return cls(shape, table, None, given, options)

    def build[F: Chain](self, family: type[F], **options: Any) -> F:
        """Return a model that has no fitted codecs yet."""
        model = family(self.shape, **self.options | options)  # type: ignore[arg-type]
        if self.table is not None:
            model.codec = model.codec.replace(schema=model.schema.typed(self.table, self.columns))
        model.contexts = model.contexts.replace(table=self.given)
        return model


def regroup(model: Chain, data: Any, context: Any, groups: Any) -> None:
    """Work out again the types of an untrained model, for groups that `from_data` may have lacked.

    Its codecs then have to be fitted anew.
    """
    old, old_given = model.schema.table, model.contexts.table
    table, given = old, old_given
    if old is not None and column_names(data):
        table = old.regrouped(data, groups, context=False)
        groups = table.persons_in(data, groups)
    elif old is not None and not model.schema.columns:
        table = integer_table(data, groups) or old
    frame = as_frame(context, old_given.names) if old_given else None
    if old_given is not None and frame is not None and len(frame) == len(groups):
        given = old_given.regrouped(frame, groups, context=True)
    sizes = [
        (t and len(t.columns), g and width_of(g)) for t, g in ((old, old_given), (table, given))
    ]
    if sizes[0] != sizes[1]:
        raise ValueError(
            "This model has inputs for labels or columns that fewer than five of these groups "
            "hold. Build it again, with from_data(data, context, groups=groups)."
        )
    for before, now in ((old, table), (old_given, given)):
        if before and now and before.columns != now.columns:
            now.report()
    model.codec = model.codec.replace(schema=model.schema.typed(table, model.schema.columns))
    model.contexts = model.contexts.replace(table=given)


def _likelihood_of_pixels(data: Any) -> dict[str, Any]:
    """Integers from 0 to 255, in images or very wide rows, are discretized."""
    x = as_tensor(data, "data", convert=False)
    if x.is_floating_point():
        return {}
    ends = [float(end) for rows in in_pieces(x) for end in rows.aminmax()]
    if min(ends) < 0 or max(ends) > 255:
        return {}
    return {"likelihood": "discretized", "levels": 2 if max(ends) <= 1 else 256}


def _row_shape(data: Any) -> tuple[int, ...]:
    x = as_tensor(data, "data", convert=False)
    if x.ndim == 0 or x.numel() == 0:
        raise ValueError(f"data has shape {tuple(x.shape)}, with no rows. Pass rows first.")
    return x.shape[1:] or (1,)


def _tables(
    data: Any, context: Any, types: Any, options: dict[str, Any], groups: Any
) -> tuple[Table | None, Table | None]:
    """Return the types of the data's columns and of the context's, where they have any."""
    mixed = column_names(data) is not None and options.get("likelihood", "gaussian") == "gaussian"
    if types is not None and not mixed:
        raise ValueError("types= is for a DataFrame, with the default likelihood. Leave it out.")
    of_context = {}
    if isinstance(types, Mapping):
        of_context = {name: types[name] for name in column_names(context) or () if name in types}
        types = {name: kind for name, kind in types.items() if name not in of_context}
    plain = "scale" in options  # It is in the data's units, which codes would bend.
    table = Table.infer(data, types, plain=plain, groups=groups) if mixed and data.size else None
    if table is not None and context is not None:
        groups = table.persons_in(data, groups)
    given = None if context is None else infer_table(context, of_context, groups)
    for part in filter(None, (table, given)):
        part.report()
    return table, given
