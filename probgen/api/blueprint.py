"""What some data say about any model of them."""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from probgen.chains.chain import Chain
from probgen.data.arrays import as_tensor, column_names, in_pieces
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
    def of(cls, data: Any, context: Any, types: Any, options: dict[str, Any]) -> Self:
        options = {name: value for name, value in options.items() if value is not None}
        table, given = _tables(data, context, types, options)
        if given is not None:
            options["context_dim"] = width_of(given)
        elif context is not None and not (options.get("classes") or options.get("context_dim")):
            options |= infer_options(context)
        if table is not None:
            return cls((len(table.columns),), table, table.names, given, options)
        shape = _row_shape(data)
        if column_names(data) is None and not {"likelihood", "levels", "scale"} & options.keys():
            pixels = {} if suits_table(shape) else _likelihood_of_pixels(data)
            table, options = None if pixels else integer_table(data), options | pixels
        return cls(shape, table, None, given, options)

    def build[F: Chain](self, family: type[F], **options: Any) -> F:
        """Return a model that has no fitted codecs yet."""
        model = family(self.shape, **self.options | options)  # type: ignore[arg-type]
        if self.table is not None:
            model.codec = model.codec.replace(schema=model.schema.typed(self.table, self.columns))
        model.contexts = model.contexts.replace(table=self.given)
        return model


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
    data: Any, context: Any, types: Any, options: dict[str, Any]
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
    table = Table.infer(data, types, plain=plain) if mixed and data.size else None
    given = None if context is None else infer_table(context, of_context)
    for name, reason in (pair for t in (table, given) if t for pair in t.left_out.items()):
        if reason != "ignored":
            logging.getLogger("probgen").warning("Left out the column %r: %s.", name, reason)
    return table, given
