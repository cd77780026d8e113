"""Recording the tensor operations of a function once, to replay them without Python's overhead.

A small Pyro model spends nearly all of its time in handlers, `vmap` and autograd. Below those
layers it is a short list of kernels. The replay runs only that list, less whatever is constant,
repeated or not asked for. `torch.compile` would do the same, but takes longer than the sampling.

A tensor is known by its storage and its layout in it, so views need no recording: a replay makes
each one that is used with a single `as_strided`.
"""

from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

Values = dict[str, Tensor]
aten = torch.ops.aten

# Nominal seconds on two CPU cores. Work is counted, not timed, so that seeded runs repeat exactly.
PER_CALL, PER_BYTE, PER_PRODUCT = 2.5e-6, 7e-11, 2.5e-11
GPU_SPEEDUP = 50  # In arithmetic. A call takes as long as on a CPU.
_PRODUCTS = (aten.mm, aten.bmm, aten.addmm, aten.baddbmm)


class Cost(NamedTuple):
    """What one replay takes."""

    overhead: float  # Nominal seconds, whatever the size of the tensors,
    arithmetic: float  # and those that grow with it.
    bytes: int  # In all the results together.


def speedup(tensor: Tensor | None) -> int:
    """Return how much quicker than on a CPU arithmetic is where a tensor is."""
    return GPU_SPEEDUP if tensor is not None and tensor.is_cuda else 1


class _Ref(NamedTuple):
    storage: int
    layout: tuple[Any, ...]  # Shape, strides and offset.


class _Call(NamedTuple):
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    reads: list[_Ref]
    results: list[_Ref | None]  # Tensors that it made.
    writes: list[int]  # Storages that it changed in place.
    cost: Cost


class BelowAutograd(TorchDispatchMode):
    """A dispatch mode that does not import `torch.compile`, which takes over a second."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


class Tape:
    """One run of `function(inputs)`, which can be replayed on other inputs of the same shapes.

    Attributes:
        outputs: Those of the recorded run.
        replayable: False if the run was random, read a number back into Python, or changed a
            tensor that it did not make.
    """

    def __init__(self, function: Callable[[Values], Values], inputs: Values) -> None:
        inputs = {name: _packed(v) for name, v in inputs.items()}
        with _Recorder(list(inputs.values())) as recorder:
            self.outputs = function(inputs)
        self._inputs = {name: recorder.ref(v) for name, v in inputs.items()}
        self._outputs = {name: recorder.ref(v) for name, v in self.outputs.items()}
        self._same: dict[int, int] = {}  # For a repeated result, the storage of the first.
        self.replayable = recorder.pure
        self._calls, self._variable = self._fold(recorder.calls)
        self._constants = {k: v for k, v in recorder.tensors.items() if k not in self._variable}
        self._replays: dict[tuple[str, ...], Callable[..., tuple[Tensor, ...]]] = {}

    def __call__(self, inputs: Values, names: tuple[str, ...]) -> Values:
        """Return the named outputs, which must not be changed in place."""
        if names not in self._replays:
            self._replays[names] = self._compile(names)
        with torch.no_grad():
            outputs = self._replays[names](*(_packed(inputs[name], False) for name in self._inputs))
        return dict(zip(names, outputs, strict=True))

    def cost(self, names: Collection[str]) -> Cost:
        costs = [Cost(0, 0, 0)] + [call.cost for call in self._needed(names)]
        return Cost(*map(sum, zip(*costs, strict=True)))

    def _fold(self, calls: list[_Call]) -> tuple[list[_Call], set[int]]:
        """Return the calls that depend on the inputs, without repeats, and their storages."""
        written = {storage for call in calls for storage in call.writes}
        made = {ref.storage for call in calls for ref in call.results if ref}
        self.replayable &= written <= made
        variable = {ref.storage for ref in self._inputs.values()} | written
        kept, seen = [], dict[str, list[int]]()
        for call in calls:
            results = [ref.storage for ref in call.results if ref]
            touched = {ref.storage for ref in call.reads}.union(results)
            if variable.isdisjoint(touched):
                continue
            variable.update(results)
            self.replayable &= bool(results or call.writes) or call.op is _CHECK
            if written.isdisjoint(touched):
                first = seen.setdefault(repr((call.op, *self._renamed(call[1:3]))), results)
                if first is not results:
                    self._same.update(zip(results, first, strict=True))
                    continue
            kept.append(call)
        return kept, variable

    def _renamed(self, value: Any) -> Any:
        return _mapped(value, _Ref, lambda ref: (self._first(ref), ref.layout))

    def _first(self, ref: _Ref) -> int:
        return self._same.get(ref.storage, ref.storage)

    def _needed(self, names: Collection[str]) -> list[_Call]:
        needed, calls = {self._first(self._outputs[name]) for name in names}, []
        for call in reversed(self._calls):
            changed = [*call.writes, *(ref.storage for ref in call.results if ref)]
            if call.op is _CHECK or not needed.isdisjoint(changed):
                needed.update(map(self._first, call.reads))
                calls.append(call)
        return calls[::-1]

    def _compile(self, names: tuple[str, ...]) -> Callable[..., tuple[Tensor, ...]]:
        """Write the calls out as a Python function, which drops each tensor after its last use."""
        scope: dict[str, Any] = {"view": torch.as_strided}
        layouts = {ref.storage: ref.layout for ref in self._inputs.values()}

        def constant(value: Any) -> str:
            scope[name := f"c{len(scope)}"] = value
            return name

        def text(value: Any) -> str:
            if isinstance(value, list):
                return f"[{', '.join(map(text, value))}]"
            if not isinstance(value, _Ref):
                return constant(value)
            if (storage := self._first(value)) not in self._variable:
                return constant(self._constants[storage].detach().as_strided(*value.layout))
            same = value.layout == layouts[storage]
            return f"t{storage}" if same else f"view(t{storage}, *{value.layout})"

        calls, outputs = self._needed(names), [self._outputs[name] for name in names]
        last = {self._first(ref): i for i, call in enumerate(calls) for ref in call.reads}
        last |= dict.fromkeys(map(self._first, outputs), -1)
        lines = [f"def replay({', '.join(f't{ref.storage}' for ref in self._inputs.values())}):"]
        for i, call in enumerate(calls):
            arguments = [*map(text, call.args), *(f"{k}={text(v)}" for k, v in call.kwargs.items())]
            layouts |= {ref.storage: ref.layout for ref in call.results if ref}
            targets = ", ".join(f"t{ref.storage}" if ref else "_" for ref in call.results) or "_"
            if str(call.op._schema).endswith("[]"):
                targets = f"[{targets}]"
            lines.append(f" {targets} = {constant(call.op._op)}({', '.join(arguments)})")
            done = set(map(self._first, call.reads)) & self._variable
            lines += [f" del t{storage}" for storage in done if last[storage] == i]
        exec("\n".join([*lines, f" return {', '.join(map(text, outputs))},"]), scope)
        return scope["replay"]


_CHECK = aten._linalg_check_errors.default  # It returns nothing, but may raise.


class _Recorder(BelowAutograd):
    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()
        self.calls, self.pure = list[_Call](), True
        self.tensors: dict[int, Tensor] = {}  # Kept alive, so that no address is used twice.
        for tensor in inputs:
            self.ref(tensor)

    def ref(self, tensor: Tensor) -> _Ref:
        storage = tensor.untyped_storage()._cdata
        self.pure &= self.tensors.setdefault(storage, tensor).dtype == tensor.dtype
        return _Ref(storage, (tuple(tensor.shape), tensor.stride(), tensor.storage_offset()))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is aten.lift_fresh.default:  # torch.tensor(...), which may yet be changed in place.
            op = aten.clone.default
        if op.is_view or op is aten._unsafe_view.default or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        reads: list[_Ref] = []

        def read(tensor: Tensor) -> _Ref:
            reads.append(self.ref(tensor))
            return reads[-1]

        given = _mapped((args, kwargs), Tensor, read)
        result = op(*args, **kwargs)
        self.pure &= torch.Tag.nondeterministic_seeded not in op.tags
        tensors = list(_tensors(result))
        refs = [None if v is None else self.ref(v) for v in tensors]
        size = sum(v.nbytes for v in tensors if v is not None)
        seconds = PER_BYTE * max(size, args[0].nbytes if reads and given[0][0] is reads[0] else 0)
        if op.overloadpacket in _PRODUCTS:
            seconds += PER_PRODUCT * result.numel() * args[-1].shape[-2]
        elif op is aten.convolution.default:
            seconds += PER_PRODUCT * result.numel() * args[1][0].numel()
        writes = [ref.storage for ref in refs if ref] if op._schema.is_mutable else []
        cost = Cost(PER_CALL, seconds / speedup(tensors[0] if tensors else None), size)
        self.calls.append(
            _Call(op, given[0], given[1], reads, [] if writes else refs, writes, cost)
        )
        return result


def _tensors(result: Any) -> Iterator[Tensor | None]:
    if isinstance(result, list | tuple):
        yield from (v if isinstance(v, Tensor) else None for v in result)
    elif isinstance(result, Tensor):
        yield result


def _mapped(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, kind):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)([_mapped(v, kind, change) for v in value])
    if isinstance(value, dict):
        return {k: _mapped(v, kind, change) for k, v in value.items()}
    return value


def _packed(tensor: Tensor, copy: bool = True) -> Tensor:
    """Return the tensor with the layout that the recording assumes."""
    if copy or tensor.storage_offset() or not tensor.is_contiguous():
        return tensor.detach().clone(memory_format=torch.contiguous_format)
    return tensor
