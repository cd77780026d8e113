"""Where training rows come from: an array or a DataLoader, less the rows held out."""

import copy
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    Subset,
)

from probgen.chains.chain import Chain
from probgen.data import design
from probgen.data.arrays import (
    PIECE_CELLS,
    check_finite,
    column_names,
    floats,
    has_gaps,
    in_pieces,
    is_integer_array,
)
from probgen.maths.cells import Cells
from probgen.runtime.chunks import take
from probgen.runtime.devices import sent
from probgen.runtime.distributed import ProcessGroup
from probgen.seeding import seeded
from probgen.tabular.sample import Sample
from probgen.training import holdout
from probgen.training.filling import MixtureImputer

Rows = tuple[Any, Tensor | None]  # Data, as a tensor in its own units or as `Cells`, and contexts.
Transform = Callable[[Tensor], Any]

MIN_RESAMPLED = 2048  # Rows that stand for a weighted or transformed source.
# Up to this many float32 numbers are mapped once and kept. Larger data are read batch by batch.
MAX_MAPPED = 1 << 26
MAX_TYPED = 1 << 24  # Cells of a DataLoader that are read for their types.
# Rows with gaps are completed several times over, up to about this many in all.
MAX_COPIES, FILLED_ROWS = 32, 200_000


class Batches(NamedTuple):
    """Training batches, in two parts: what the host does for each, and what the device does."""

    draws: Iterator[tuple[Any, ...]]  # Tensors, of which the first has the rows, and flags.
    rows: Callable[..., Rows]  # Makes a batch of one draw, with no wait for the device.


class Source(ABC):
    """Rows with their contexts. They are in their own units until `batches` maps them."""

    columns: list[str | int] | None = None
    context_columns: list[str | int] | None = None
    gaps = False  # Whether it is known to have missing cells.

    def __init__(self, chain: Chain, transform: Transform | None, what: str) -> None:
        self.chain, self.transform, self.what = chain, transform, what

    @abstractmethod
    def once(self) -> Iterator[Rows]:
        """Yield every row once, transformed and checked."""

    @abstractmethod
    def split(self, share: float | None) -> tuple[Source, Source | None]:
        """Return the rows to train on, and those held out if any can be."""

    @abstractmethod
    def batches(
        self, size: int, seed: int, processes: ProcessGroup, start: int, *, internal: bool
    ) -> Batches:
        """Return this process's training batches without end, from batch number `start`."""

    @property
    @abstractmethod
    def rows(self) -> float:
        """How many there are, without copies. Infinite if that is not known."""

    def gather(self, most: float = math.inf) -> Rows:
        """Return about `most` rows at most, in one piece, to be counted equally."""
        xs, cs, n = [], [], 0
        for x, c in self.once():
            xs.append(x)
            cs.append(c)
            if (n := n + len(x)) >= most:
                break
        return torch.cat(xs), None if cs[0] is None else torch.cat(cs)  # type: ignore[arg-type]

    def sample(self, most: int) -> tuple[Sample, Tensor | None]:
        """Like `gather`, but each row comes once, with its weight and its group."""
        x, context = self.gather(most)
        return Sample.of(x), context

    def _prepared(self, x: Tensor) -> Tensor:
        if self.transform is not None:
            x = self.chain.schema.read(self.transform(x), "What transform returned")
        gaps = self.gaps or self.chain.takes_boxes
        self.chain.codec.check(x, self.what, training=True, gaps=gaps)
        return x

    def _streamed(self, batches: Iterator[Rows], internal: bool, gaps: bool | None) -> Batches:
        """Send each batch to the device, and map it there. If `gaps` is None, each is searched."""
        chain, device = self.chain, self.chain.like.device

        def draw(x: Tensor, context: Tensor | None) -> tuple[Any, ...]:
            holed = chain.takes_boxes and (has_gaps(x) if gaps is None else gaps)
            return sent(x, device), None if context is None else sent(context, device), holed

        def rows(x: Tensor, context: Tensor | None, holed: bool) -> Rows:
            return to_internal(chain, (x, context), holed) if internal else (x, context)

        return Batches(itertools.starmap(draw, batches), rows)


class ArraySource(Source):
    """Rows in memory, or in a memory map. `index` says which are this source's, so none is copied.

    A row that has copies is there once, with the weight of them all.

    Attributes:
        weights, groups: One for each row of x.
        fills: For a diffusion, completions of the rows with gaps, (rows with gaps, copies, D).
        slots: Each row's place in `fills`, or -1.
    """

    def __init__(
        self,
        chain: Chain,
        data: Any,
        context: Any,
        transform: Transform | None,
        what: str,
        *,
        checked: bool = True,
        weights: Any = None,
        groups: Any = None,
    ) -> None:
        super().__init__(chain, transform, what)
        self.columns, self.context_columns = column_names(data), column_names(context)
        self.x = chain.schema.read(data, what, convert=False, whole=not chain.takes_gaps).detach()
        self.gaps = check_finite(self.x, what, chain.schema.columns or self.columns, gaps=True)
        if transform is None and checked:
            chain.codec.check(self.x, what, training=True)
        given, context = context, chain.contexts.read_rows(context, len(self.x))
        self.context = None if context is None else context.detach().to(self.x.device)
        n, codes = len(self.x), chain.codec.codes
        weights = design.read_weights(weights, data, n)
        for table, frame in ((chain.schema.table, data), (chain.contexts.table, given)):
            groups = table.groups_in(frame) if table and groups is None else groups

        def read(places: np.ndarray) -> Rows:
            index = torch.from_numpy(places).to(self.x.device)
            return self.x[index], take(self.context, index)

        original = design.originals(read, n, self.x[0].numel(), codes.labelled if codes else None)
        self.weights = np.bincount(original, weights, n)
        self.groups = (
            original
            if groups is None
            else design.merged(design.read_groups(groups, data, n), original)
        )
        self.index = np.flatnonzero(self.weights)
        self.fills: Tensor | None = None

    @property
    def rows(self) -> float:
        return len(self.index)

    def once(self) -> Iterator[Rows]:
        size = 1024 if self.transform else max(1, PIECE_CELLS // self.x[0].numel())
        return map(self._rows, self._own().split(size))

    def fill(self, imputer: MixtureImputer) -> None:
        own = self._own()
        holed = torch.cat([i[self.x[i].isnan().any(1)] for i in own.split(1 << 16)])
        if len(holed):
            copies = min(MAX_COPIES, math.ceil(FILLED_ROWS / len(holed)))
            self.slots = torch.full((len(self.x),), -1, device=own.device)
            self.slots[holed] = torch.arange(len(holed), device=own.device)
            self.fills = imputer(self.x[holed], take(self.context, holed), copies)

    def gather(self, most: float = math.inf) -> Rows:
        index, weights = self.index, self.weights[self.index]
        # A few rows go through a transform several times, since it may be random.
        if np.ptp(weights) == 0 and (self.transform is None or len(index) >= MIN_RESAMPLED):
            return Source.gather(self._at_most(most))
        size = int(min(most, max(len(index), MIN_RESAMPLED)))
        return Source.gather(self._subset(index[resampled(weights, size, 0.5)]))

    def sample(self, most: int) -> tuple[Sample, Tensor | None]:
        some = self._at_most(most)
        x, context = Source.gather(some)
        weights, groups = (torch.from_numpy(v[some.index]) for v in (self.weights, self.groups))
        return Sample(x, weights / weights.max(), groups), context

    def split(self, share: float | None) -> tuple[Source, Source | None]:
        train, held = holdout.split(self.groups[self.index], share)
        if len(held) == 0:
            return self, None
        return self._subset(self.index[train]), self._subset(self.index[held])

    def batches(
        self, size: int, seed: int, processes: ProcessGroup, start: int, *, internal: bool
    ) -> Batches:
        chain, numbers = self.chain, self.x.numel()
        boxes, weights = self.gaps or chain.codec.has_intervals, self._unequal_weights()
        # A diffusion gets new points of its intervals and gaps in every batch.
        fixed = self.transform is None and (chain.takes_boxes or not boxes)
        if not (fixed and internal and numbers * (6 if boxes else 1) <= MAX_MAPPED):
            indices = shuffled(self._own(), weights, size, seed, start, processes)
            batches = (self._rows(index, at_random=True) for index in indices)
            return self._streamed(batches, internal, None if self.transform else self.gaps)
        # Map and move everything once, so that a batch is a single lookup.
        context = chain.contexts.encode(self.context, chain.like)
        draws = zip(
            shuffled(self._own().to(chain.like.device), weights, size, seed, start, processes)
        )
        cells = Cells.cat([chain.cells(rows, gaps=self.gaps) for rows in in_pieces(self.x)])

        def rows(index: Tensor) -> Rows:
            return cells.map_rows(lambda v: v.index_select(0, index)), take(context, index)

        return Batches(draws, rows)

    def _own(self) -> Tensor:
        return torch.from_numpy(self.index).to(self.x.device)

    def _unequal_weights(self) -> np.ndarray | None:
        weights = self.weights[self.index]
        return weights if np.ptp(weights) > 0 else None

    def _at_most(self, most: float) -> ArraySource:
        """Take rows from all over the data, which may be sorted."""
        if (n := len(self.index)) <= most:
            return self
        return self._subset(self.index[holdout.split(np.arange(n), most / n)[1]])

    def _rows(self, index: Tensor, *, at_random: bool = False) -> Rows:
        x = floats(self.x.index_select(0, index))
        if self.fills is not None:
            slots, copies = self.slots[index], self.fills.shape[1]
            which = torch.randint_like(slots, copies) if at_random else 0
            x = torch.where(slots[:, None] < 0, x, self.fills[slots, which])
        return x if self.transform is None else self._prepared(x), take(self.context, index)

    def _subset(self, index: np.ndarray) -> ArraySource:
        subset = copy.copy(self)
        subset.index = index
        return subset


class LoaderSource(Source):
    """A DataLoader of x, (x,) or (x, context). An unconditional model ignores the contexts."""

    def __init__(
        self, chain: Chain, loader: DataLoader[Any], transform: Transform | None, what: str
    ) -> None:
        super().__init__(chain, transform, what)
        self.loader, self.prepares, self._plain = loader, True, _gives_every_row(loader)

    @property
    def rows(self) -> float:
        return len(self.loader.dataset) if self._plain else math.inf  # type: ignore[arg-type]

    def once(self) -> Iterator[Rows]:
        empty = True
        for batch in self.loader:
            x, *rest = batch if isinstance(batch, tuple | list) else (batch,)
            x = self.chain.schema.read(x, f"A batch of {self.what}").detach()
            x = self._prepared(x) if self.prepares else x
            context = rest[0] if rest and self.chain.contexts.width else None
            empty = False
            yield x, self.chain.contexts.read_rows(context, len(x))
        if empty:
            raise ValueError(
                f"The DataLoader of {self.what} gave no batches. It must be one that can be read "
                "again and again, with at least one batch each time (check drop_last=)."
            )

    def split(self, share: float | None) -> tuple[Source, Source | None]:
        loader = self.loader
        if not self._plain or loader.batch_size is None:
            return self, None
        n, size = int(self.rows), math.prod(self.chain.shape)
        original = (
            np.arange(n) if share == 0 or not n else design.originals(self._read, n, size, None)
        )
        train, held = holdout.split(original, share)
        if len(held) == 0:
            return self, None
        drop_last = loader.drop_last and len(train) >= loader.batch_size
        return self._subset(train, shuffle=True, drop_last=drop_last), self._subset(held)

    def batches(
        self, size: int, seed: int, processes: ProcessGroup, start: int, *, internal: bool
    ) -> Batches:
        return self._streamed(self._passes(processes), internal, None)

    def _read(self, places: np.ndarray) -> Rows:
        """Return some rows in order and untransformed, with no draw from the run's generator."""
        subset = self._subset(places)
        subset.prepares = False
        with seeded(0):
            return subset.gather()

    def _passes(self, processes: ProcessGroup) -> Iterator[Rows]:
        source: Source = self
        if processes.size > 1 and self._plain:
            own = np.arange(len(self.loader.dataset))[processes.rank :: processes.size]  # type: ignore[arg-type]
            source = self._subset(own, shuffle=True)
        for turn in itertools.count():
            if isinstance(self.loader.sampler, DistributedSampler):
                self.loader.sampler.set_epoch(turn)
            yield from source.once()

    def _subset(self, index: np.ndarray, **options: Any) -> LoaderSource:
        kept = ("batch_size", "num_workers", "collate_fn", "pin_memory", "worker_init_fn")
        kept += ("timeout", "prefetch_factor", "persistent_workers", "multiprocessing_context")  # type: ignore[assignment]
        options |= {name: getattr(self.loader, name) for name in kept}
        loader = DataLoader(Subset(self.loader.dataset, index.tolist()), **options)
        return LoaderSource(self.chain, loader, self.transform, self.what)


def open_source(
    chain: Chain, data: Any, context: Any, transform: Transform | None, what: str, **options: Any
) -> Source:
    """Return the source for whatever the user passed, with any `weights` and `groups`."""
    if not isinstance(data, DataLoader):
        return ArraySource(chain, data, context, transform, what, **options)
    if any(value is not None for value in options.values()):
        raise ValueError(
            "weights= and groups= are for rows in memory. Give a DataLoader a "
            "WeightedRandomSampler, or pass rows of other groups as validation=."
        )
    if context is not None:
        raise ValueError("With a DataLoader, leave context= out and have it yield (x, context).")
    return LoaderSource(chain, data, transform, what)


def integer_rows(data: Any) -> tuple[Any, bool]:
    """Return a DataLoader's rows if they are integers, and whether it may give others later.

    Any other data come back as they are.
    """
    if not isinstance(data, DataLoader):
        return data, False
    rows, cells = list[Tensor](), 0
    with seeded(0):
        for batch in data:
            x = batch[0] if isinstance(batch, tuple | list) else batch
            if not is_integer_array(x):
                return data, False
            rows.append(torch.as_tensor(x))
            if (cells := cells + rows[-1].numel()) > MAX_TYPED:
                break
    more = cells > MAX_TYPED or data.drop_last or not _gives_every_row(data)
    return torch.cat(rows) if rows else data, more


def _gives_every_row(loader: DataLoader[Any]) -> bool:
    """Any other sampler has its own idea of which rows to use, so it is left alone."""
    usual = type(loader.sampler) in (SequentialSampler, RandomSampler)
    return usual and loader.batch_size is not None


def to_internal(chain: Chain, rows: Rows, gaps: bool | None = None) -> Rows:
    """Map rows and their contexts to what the networks take."""
    return chain.cells(rows[0], gaps=gaps), chain.contexts.encode(rows[1], chain.like)


def resampled(weights: np.ndarray, n: int, offset: float | np.ndarray) -> np.ndarray:
    """Return n places for each offset in [0, 1), as nearly in proportion to weights as can be."""
    edges = weights.cumsum()
    return edges[:-1].searchsorted((np.arange(n) + offset) * (edges[-1] / n), "right")


def shuffled(
    index: Tensor,
    weights: np.ndarray | None,
    size: int,
    seed: int,
    start: int,
    processes: ProcessGroup,
) -> Iterator[Tensor]:
    """Yield full batches from one shuffled pass after another, as a function of seed and step."""
    n = len(index)
    passes = math.ceil(64 * size / n)  # Shuffled together, to spread the cost of shuffling.
    per_block = passes * n // size
    first, skip = divmod(start, per_block)
    for block in itertools.count(first):
        rng = np.random.default_rng([seed, block])
        if weights is None:
            rows = np.tile(np.arange(n), (passes, 1))
        else:
            rows = resampled(weights, n, rng.random((passes, 1)))
        order = rng.permuted(rows, axis=1).ravel()[: per_block * size]
        batches = index[sent(torch.from_numpy(order), index.device)].view(-1, size)
        yield from batches[skip:, processes.share(size)]
        skip = 0
