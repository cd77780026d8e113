"""Replaying a step as a CUDA graph.

A small network's step is a hundred short kernels, and launching one from Python takes longer than
running it. A graph launches them all at once. It holds kernels and addresses, and none of the
Python between them, so it serves only a step that never synchronises with the host and does the
same thing every time. Each step is tested for that, and stays eager if it fails.
"""

import gc
import logging
import math
import random
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

Outputs = tuple[Tensor | None, ...]
Step = Callable[..., Outputs]

MAX_GRAPHS = 4  # Of one step: one for each shape of its inputs.
# A graph keeps its step's memory. A step that takes more than this fraction of the device's gains
# nothing from one either, since its kernels are long.
MAX_MEMORY_FRACTION = 0.25
# Relative, between a replay and the eager step. Atomic additions have no fixed order.
TOLERANCE = 1e-5

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_log = logging.getLogger("probgen")


class Uncapturable(Exception):
    """Says why a step has to run eagerly."""


def captured(
    step: Step,
    device: torch.device,
    *,
    state: Iterable[Tensor] = (),
    networks: nn.Module | None = None,
    warmup: int = 1,
) -> Step:
    """Return an equivalent step, which runs as a CUDA graph wherever that is shown to agree.

    Args:
        step: Takes tensors on the device, and flags. Anything else that it reads stays in place.
        state: The tensors that it changes in place, besides the networks' buffers.
        networks: The modules that it calls, which may be the user's.
        warmup: How many calls to run eagerly first. A capture costs about as much as ten.
    """
    if device.type != "cuda":
        return step
    return _Captured(step, device, list(state), networks or nn.Module(), warmup)


class _Captured:
    def __init__(
        self,
        step: Step,
        device: torch.device,
        state: list[Tensor],
        networks: nn.Module,
        warmup: int,
    ) -> None:
        self.step, self.device, self.networks = step, device, networks
        self.state, self.warmup = state, warmup
        self.graphs: dict[Any, _Graph] = {}
        self.calls: Counter[Any] = Counter()
        self.trying = True

    def __call__(self, *inputs: Any) -> Outputs:
        key = tuple([(v.shape, v.dtype) if isinstance(v, Tensor) else v for v in inputs])
        if (graph := self.graphs.get(key)) is not None:
            return graph(inputs)
        self.calls[key] += 1
        if not self.trying or self.calls[key] <= self.warmup or len(self.graphs) == MAX_GRAPHS:
            return self.step(*inputs)
        with _on_side_stream(self.device):
            return self._try(key, inputs)

    def _try(self, key: Any, inputs: tuple[Any, ...]) -> Outputs:
        """Run the step eagerly. Then rewind, and keep a graph if its replay gives the same."""
        state = [*self.state, *self.networks.buffers()]
        start, host = _Snapshot(state, self.device), _host_state(self.networks)
        with _recording_syncs() as syncs:
            outputs = self.step(*inputs)
        end = _Snapshot(state, self.device)
        try:
            self._check(syncs, host)
            start.restore()
            graph = _Graph(self.step, inputs, self.device)
            replayed = graph(inputs)
            if not all(map(_agree, [*replayed, *state], [*outputs, *end.values], strict=True)):
                raise Uncapturable("its replay differs from the plain step")
            self.graphs[key] = graph
            _log.debug("A step runs as a CUDA graph.")
        except Uncapturable as reason:
            self.trying = False
            _log.info("A step runs without a CUDA graph, since %s.", reason)
        finally:
            end.restore()
        return outputs

    def _check(self, syncs: list[str], host: _HostState) -> None:
        if syncs:
            raise Uncapturable(f"it waits for the device at {syncs[0]}")
        if _has_hooks(self.networks):
            raise Uncapturable("a network has hooks")
        if not _same(host, _host_state(self.networks)):
            raise Uncapturable("a network keeps state, or draws random numbers, on the host")
        total = torch.cuda.get_device_properties(self.device).total_memory
        if torch.cuda.memory_reserved(self.device) > MAX_MEMORY_FRACTION * total:
            raise Uncapturable("memory is short")


class _Graph:
    """A captured step, with static input and output buffers."""

    def __init__(self, step: Step, inputs: tuple[Any, ...], device: torch.device) -> None:
        self.inputs = [v.clone() if isinstance(v, Tensor) else v for v in inputs]
        self.graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
        try:
            with _capturing(self.graph, pool):
                self.outputs = step(*self.inputs)
        except Exception as error:  # The eager step has just shown that nothing else is at fault.
            _recover(device, pool)
            raise Uncapturable(f"its capture failed ({str(error)[:160]})") from None

    def __call__(self, inputs: tuple[Any, ...]) -> Outputs:
        for static, given in zip(self.inputs, inputs, strict=True):
            if isinstance(static, Tensor):
                static.copy_(given)
        self.graph.replay()
        return tuple([None if v is None else v.clone() for v in self.outputs])


class _Snapshot:
    """The values of some tensors, and the state of their device's generator."""

    def __init__(self, tensors: list[Tensor], device: torch.device) -> None:
        self.tensors, self.device = tensors, device
        self.values = [v.detach().clone() for v in tensors]
        self.generator = torch.cuda.get_rng_state(device)

    def restore(self) -> None:
        for tensor, value in zip(self.tensors, self.values, strict=True):
            if not torch.equal(tensor, value):  # An expanded one cannot be written.
                tensor.data.copy_(value)
        torch.cuda.set_rng_state(self.generator, self.device)


@contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, pool: Any) -> Iterator[None]:
    """Capture on the current stream, with garbage collection off, as it may free a graph."""
    collecting = gc.isenabled()
    gc.disable()
    graph.capture_begin(pool, capture_error_mode="thread_local")
    try:
        yield
    finally:
        if collecting:
            gc.enable()
        graph.capture_end()


def _recover(device: torch.device, pool: Any) -> None:
    """Torch's allocator and generator stay in a failed capture. A good one frees the latter."""
    with suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(device.index, pool)
    with _capturing(torch.cuda.CUDAGraph(), None):
        torch.rand((), device=device)


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One per device, since cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)


@contextmanager
def _on_side_stream(device: torch.device) -> Iterator[None]:
    """The default stream cannot be captured."""
    current, side = torch.cuda.current_stream(device), _side_stream(device)
    side.wait_stream(current)
    try:
        with torch.cuda.device(device), torch.cuda.stream(side):
            yield
    finally:
        current.wait_stream(side)


@contextmanager
def _recording_syncs() -> Iterator[list[str]]:
    """Yield a list, which afterwards has the file and line of each host-device synchronisation."""
    locations, before = list[str](), torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield locations
        finally:
            torch.cuda.set_sync_debug_mode(before)
    locations += [f"{w.filename}:{w.lineno}" for w in caught if "called a sync" in str(w.message)]


_HostState = tuple[list[Any], list[Any]]  # What must be the same objects, and what must be equal.


def _host_state(networks: nn.Module) -> _HostState:
    """Return what a replay would not update: modules' attributes, and the host's RNG states."""
    attributes = [v for m in networks.modules() for v in (*vars(m).values(), *m._buffers.values())]
    tensors = [v for v in attributes if isinstance(v, Tensor) and v.is_cpu]
    sizes = [len(v) for v in attributes if isinstance(v, Sized) and not isinstance(v, Tensor)]
    legacy: Any = np.random.get_state()
    generators = [
        random.getstate(),
        legacy[1].tobytes(),
        legacy[2:],
        torch.get_rng_state().tolist(),
    ]
    return attributes, [sizes, [v._version for v in tensors], generators]


def _same(a: _HostState, b: _HostState) -> bool:
    return list(map(id, a[0])) == list(map(id, b[0])) and a[1] == b[1]


def _has_hooks(networks: nn.Module) -> bool:
    modules = any(getattr(m, name) for m in networks.modules() for name in _HOOKS)
    everywhere = any(getattr(nn.modules.module, f"_global{name}") for name in _HOOKS)
    return modules or everywhere or any(p._backward_hooks for p in networks.parameters())


def _agree(a: Tensor | None, b: Tensor | None) -> bool:
    if a is None or b is None:
        return a is b
    if torch.equal(a, b):
        return True
    if not b.is_floating_point():
        return False
    scale = float(b.nan_to_num(0, 0, 0).double().norm()) / math.sqrt(b.numel())
    return torch.allclose(a, b, TOLERANCE, TOLERANCE * scale, equal_nan=True)
