"""The hierarchical VAE that every family is.

With levels z_1 (next to the data) to z_L, both the model and the guide run from the top down:

    p(x, z) = p(z_L) p(z_{L-1} | z_L) ... p(z_1 | z_2) p(x | z_1)
    q(z | x) = q(z_L | x) q(z_{L-1} | z_L, x) ... q(z_1 | z_2, x)

The guide shares the model's order because `TraceMeanField_ELBO` takes a KL site by site, which
is right only if both sides of each site are conditioned on the same levels.

Methods named `p_*` and `q_*`, and `cost`, work in internal coordinates with an encoded context.
"""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import pyro
import torch
from pyro import poutine
from pyro.distributions import TorchDistribution, Uniform
from pyro.distributions.util import is_validation_enabled
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle, unserializable_hook

from probgen.chains import store, weighing
from probgen.chains.base_mixture import BaseMixture
from probgen.chains.mapping import mappable
from probgen.chains.observation import Observation
from probgen.checks import check_int, positive
from probgen.data.codec import Codec
from probgen.data.context import ContextCodec
from probgen.data.schema import MAX_TABLE_COLUMNS, Schema
from probgen.maths.cells import Cells
from probgen.maths.gaussian import LinearGaussian
from probgen.maths.precision import without_tf32


class Batch(NamedTuple):
    """The arguments of a Pyro model or guide, read and checked."""

    observed: Tensor | None  # In the data's units.
    context: Tensor | None  # Encoded.
    beta: float
    u: Tensor | None = None  # How far through each cell's interval a diffusion starts.


class Chain(nn.Module, ABC):
    """A top-down chain of conditionals, with its Pyro `model` and `guide`.

    Attributes:
        depth: L, the number of latent levels.
        beta: The weight of the KL terms in training.
        like: An empty tensor with the networks' device and dtype.
        options: What the model was built with, every default filled in, as files keep it.
        trained: Whether `fit` has run, a gradient has reached the weights, or they were loaded.
    """

    like: Tensor
    observed_site: str
    takes_boxes: bool  # Whether its decoder gives the mass of intervals and gaps exactly.
    base: BaseMixture  # In the families that have one.

    def __init__(self, codec: Codec, contexts: ContextCodec, depth: int, beta: float = 1.0) -> None:
        super().__init__()
        self.codec, self.contexts, self.depth = codec, contexts, depth
        self.beta = positive("beta", beta, or_zero=True)
        self.register_buffer("like", torch.empty(0), persistent=False)
        self.options: dict[str, Any] = {}
        self.trained = False
        self._watchers: list[RemovableHandle] = []

    # What each family supplies.

    @abstractmethod
    def site(self, level: int) -> str:
        """Return the name of a level's sample site."""

    @abstractmethod
    def p_top(self) -> TorchDistribution:
        """Return p(z_L)."""

    @abstractmethod
    def p_level(self, level: int, above: Tensor, context: Tensor | None) -> TorchDistribution:
        """Return p(z_level | z_{level + 1})."""

    @abstractmethod
    def p_data(self, z_1: Tensor, context: Tensor | None) -> Observation:
        """Return p(x | z_1)."""

    @abstractmethod
    def q_evidence(self, cells: Cells, context: Tensor | None) -> Any:
        """Return whatever the guide needs of x, worked out once for all levels."""

    @abstractmethod
    def q_level(
        self, level: int, above: Tensor | None, evidence: Any, context: Tensor | None
    ) -> TorchDistribution:
        """Return q(z_level | z_{level + 1}, x). At the top there is nothing above."""

    @abstractmethod
    def cost(self, cells: Cells, context: Tensor | None) -> Tensor:
        """Return one unbiased draw of minus the bound per row, with KL terms weighted by beta."""

    def cheap_pair(self) -> tuple[Any, Any]:
        """Return the quickest Pyro pair with the same ELBO, which need be no joint density."""
        return self.model, self.guide

    def fixed_tensors(self) -> dict[str, Tensor]:
        """Return what defines the model besides its options and its state dict."""
        return {}

    def finest_scale(self) -> float:
        """Return the smallest spread, in internal coordinates, that its networks must resolve."""
        return 0.0

    def become_gaussian(self, law: LinearGaussian) -> LinearGaussian:
        """Give the free cells the nearest law to this that the model can hold, and return that."""
        raise NotImplementedError

    def weights(self, *, of_guide: bool) -> Iterator[tuple[str, nn.Parameter]]:
        """Return the weights that the model, or the guide, depends on."""
        return iter(()) if of_guide else self.named_parameters()

    # The Pyro pair.

    def model(
        self,
        x: Any = None,
        context: Any = None,
        *,
        size: int | None = None,
        beta: float | None = None,
    ) -> Tensor:
        """The Pyro model p(x, z), with one site per level inside the plate "rows".

        Args:
            x: Rows in the data's units, or None to generate them.
            context: A label or covariates, one per row or one for all.
            size: The length of the data set, when x is a minibatch of it. With no x, the
                number of rows to generate.
            beta: The weight of the KL terms in this call, to anneal them.
        """
        with self.rows(x, context, size, beta, guide=False) as batch:
            with weighted(batch.beta):
                z_1 = self._draw_from_prior(batch.context)
            p = self.p_data(z_1, batch.context)
            p.u = batch.u
            return pyro.sample(self.observed_site, p, obs=batch.observed)

    def guide(
        self,
        x: Any = None,
        context: Any = None,
        *,
        size: int | None = None,
        beta: float | None = None,
    ) -> Tensor:
        """The Pyro guide q(z | x), which returns z_1. It takes the arguments of `model`."""
        with self.rows(x, context, size, beta, guide=True) as batch, weighted(batch.beta):
            if batch.observed is None:
                return self._draw_from_prior(batch.context)
            evidence = self.q_evidence(self.cells(batch.observed, batch.u), batch.context)
            z = None
            for level in range(self.depth, 0, -1):
                z = pyro.sample(self.site(level), self.q_level(level, z, evidence, batch.context))
            assert z is not None
            return z

    def _draw_from_prior(self, context: Tensor | None) -> Tensor:
        z = pyro.sample(self.site(self.depth), self.p_top())
        for level in range(self.depth - 1, 0, -1):
            z = pyro.sample(self.site(level), self.p_level(level, z, context))
        return z

    @contextmanager
    def rows(
        self, x: Any, context: Any, size: int | None, beta: float | None, *, guide: bool
    ) -> Iterator[Batch]:
        """Begin a Pyro model or guide: register weights, read arguments and open the plate."""
        store.register(self, self.weights(of_guide=guide))
        # Values are checked under Pyro's switch, as its own are: a check waits for the GPU.
        check = is_validation_enabled()
        n = size = None if size is None else check_int("size", size)
        if x is not None:
            x = self.schema.read(x, whole=not self.takes_boxes).to(self.like.device)
            n = len(x)
            if check:
                self.codec.check(x, training=True, gaps=self.takes_boxes)
        c = self.contexts.read(context, n, check=check)
        n = n or (1 if c is None else c.shape[-2])
        if size is not None and size < n:
            raise ValueError(
                f"size is the length of the whole data set, but {size} is less than the {n} rows "
                "of x. Pass len(data), or leave it out if x is all the data."
            )
        beta = self.beta if beta is None else positive("beta", beta, or_zero=True)
        if size is not None and size > n:
            weighing.refuse(
                f"size={size} scales the log density of these {n} rows by {size / n:g}",
                "Leave size= out",
            )
        if beta != 1:
            weighing.refuse(
                f"beta={beta:g} scales the log density of the latents",
                "Pass beta=1 with the rows, or set the model's beta to 1",
            )
        # Only the subsample's length matters: it makes Pyro scale the batch by size / n.
        subsample = torch.arange(n, device=self.like.device)
        with pyro.plate("rows", size or n, subsample=subsample):
            u = None
            if x is not None and self.codec.has_intervals and not self.takes_boxes:
                zeros = x.new_zeros(self.shape, dtype=torch.float64)
                u = pyro.sample(
                    "within", Uniform(zeros, zeros + 1).mask(False).to_event(zeros.ndim)
                )
            yield Batch(x, self.contexts.encode(c, self.like), beta, u)

    # Shared by the algorithms.

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one row."""
        return self.codec.shape

    @property
    def schema(self) -> Schema:
        return self.codec.schema

    @property
    def takes_gaps(self) -> bool:
        """Whether it trains on rows with gaps and scores them, as boxes or by a mixture."""
        return self.takes_boxes or self.schema.is_table

    def check_takes_gaps(self, verb: str) -> None:
        if not self.takes_gaps:
            raise ValueError(
                f"Some cells are NaN. A DDPM can {verb} rows with gaps only if they are tables of "
                f"up to {MAX_TABLE_COLUMNS} columns. Use a VAE, which takes any, or drop them."
            )

    def cells(
        self, x: Tensor, u: Tensor | float | None = None, *, gaps: bool | None = None
    ) -> Cells:
        """Encode rows in the data's units, on the model's device.

        A chain that takes no boxes gets points: a share u of the way through any intervals, or at
        random. Saying whether there are `gaps` saves a wait for the device.
        """
        x = x.to(self.like.device)
        if self.takes_boxes:
            return self.codec.encode(x, self.like.dtype, gaps=gaps)
        return self.codec.points(x, self.like.dtype, u)

    def read(
        self, x: Any, context: Any, *, training: bool = False, gaps: bool = True
    ) -> tuple[Tensor, Tensor | None]:
        """Return a user's rows and their contexts, checked but still in their own units."""
        x = self.schema.read(x, whole=not gaps)
        self.codec.check(x, training=training, gaps=gaps)
        return x, self.contexts.read_rows(context, len(x))

    @contextmanager
    def mode(self, *, training: bool, gradients: bool | None = None) -> Iterator[None]:
        """Switch dropout, batch statistics and with them gradients on or off, for one block.

        Outside training, CUDA's convolutions and products keep all of float32's digits.
        """
        before = [(module, module.training) for module in self.modules()]
        self.train(training)
        try:
            with (
                torch.set_grad_enabled(training if gradients is None else gradients),
                without_tf32() if self.like.is_cuda and not training else nullcontext(),
            ):
                yield
        finally:
            for module, was_training in before:
                module.training = was_training

    @contextmanager
    def query(self) -> Iterator[None]:
        """Ask the networks without changing them or dropping units. Gradients still flow."""
        codecs = filter(None, (self.codec, self.contexts.codec))
        convolves_or_warps = len(self.shape) == 3 or not all(c.warp.is_identity for c in codecs)
        with (
            self.mode(training=False, gradients=torch.is_grad_enabled()),
            mappable(convolves_or_warps),
        ):
            yield

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """Like `query`, but no gradient reaches the weights, and Pyro does not see them."""
        trained = [p for p in self.parameters() if p.requires_grad]
        try:
            for p in trained:
                p.requires_grad = False
            with self.query(), poutine.block():
                yield
        finally:
            for p in trained:
                p.requires_grad = True

    def mark_trained(self, trained: bool = True) -> None:
        """Set `trained`. While it is off, the first gradient of a weight, as in SVI, sets it."""
        for watcher in self._watchers:
            watcher.remove()
        self.trained, owner = trained, weakref.ref(self)

        @unserializable_hook
        def notice(gradient: Tensor) -> None:
            if (chain := owner()) is not None:
                chain.mark_trained()

        watched = () if trained else (p for p in self.parameters() if p.requires_grad)
        self._watchers = [p.register_hook(notice) for p in watched]

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self.mark_trained()

    def __getstate__(self) -> dict[str, Any]:
        store.forget(self)
        return super().__getstate__() | {"_watchers": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.mark_trained(self.trained)


def weighted(beta: float) -> AbstractContextManager[Any]:
    """Scale the log densities of the sites inside by beta."""
    if beta == 1:
        return nullcontext()
    return poutine.scale(scale=beta) if beta > 0 else poutine.mask(mask=False)
