"""A StableHLO module as its own reference, on stock XLA: whole if it fits, or piece by piece."""

from __future__ import annotations

import functools
import importlib.util
import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass

import numpy as np

from hloflow.ir import constants, mlir
from hloflow.ir.partition import pieces
from hloflow.ir.read import entry, load, shapes
from hloflow.ir.rewrite import retype, tuples
from hloflow.ir.scan import stock_constants
from hloflow.runtime import xla
from hloflow.runtime.evaluate import Place, Run
from hloflow.runtime.targets.target import CPU
from hloflow.runtime.xla.stock import StockXla, as_type
from hloflow.spec import dataflow, digests, dtypes
from hloflow.spec.dataflow import Moved
from hloflow.spec.dtypes import Array, Arrays
from hloflow.spec.errors import ValidationError
from hloflow.spec.wiring import Operand
from hloflow.storage.checkpoints import stock_readers
from hloflow.storage.checkpoints.orbax import OrbaxTensor
from hloflow.storage.checkpoints.tensorflow import VARIABLES, TensorFlowCheckpoint, fails_checksum
from hloflow.storage.formats.protobuf import Message
from hloflow.storage.fs import files
from hloflow.storage.tensors.encodings import SplatTensor
from hloflow.storage.tensors.lazy import HeldTensor, InlineTensor, LazyTensor, as_bytes
from hloflow.storage.tensors.packed import PackedTensor
from hloflow.storage.tensors.restacked import by_layers, restacked
from hloflow.storage.tensors.weights import Weights
from hloflow.tasks.base.model import Oracle, Query
from hloflow.tasks.base.origin import Container, ModuleOrigin
from hloflow.tasks.base.process import progress
from hloflow.tasks.sources.reference import memory
from hloflow.tasks.sources.transform.cast import cast


@dataclass(frozen=True)
class _Blocks(LazyTensor):
    blocks: Callable[[], Iterable[Array] | None]

    def chunks(self) -> Iterator[memoryview]:
        return map(as_bytes, self.blocks() or ())


class ModuleOracle(Oracle):
    def __init__(
        self,
        origin: ModuleOrigin,
        shipped: Mapping[str, str],
        fits_whole: bool,
        quantised: Mapping[str, LazyTensor],
    ) -> None:
        self._origin, self.fits_whole, self.quantised = origin, fits_whole, quantised
        self.weights = {name: cast(t, shipped[name], name) for name, t in origin.weights.items()}
        """As the source has them. The evaluator takes them as the bundle stores them."""
        self._arguments = tuple(
            Moved(kind="weight", name=a.name, stacking=origin.stacked[a.name])
            if a.kind == "weight" and a.name in origin.stacked
            else a
            for a in origin.arguments
        )
        self._unpacked: dict[str, LazyTensor] = {}
        self._substitutes: dict[str, LazyTensor] = {}
        self._splits: dict[frozenset[str], dataflow.Dataflow[pieces.Step]] = {}
        self._xla = StockXla(Weights(self.weights), exact_rounding=True)

    @functools.cached_property
    def _types(self) -> tuple[bool, bool, list[str]]:
        """Whether it has half-precision values, whether it can be widened, and its results'."""
        with mlir.parsed(self._origin.module) as module:
            half = retype.half_type(module) is not None
            results = mlir.signature(mlir.main(module)).results
            declared = [mlir.spec_of("a result", result).dtype for result in results]
            return half, not half or retype.can_widen(module), declared

    def answer(self, queries: Sequence[Query]) -> list[Arrays]:
        return self.advance(queries, frozenset().union(*(q.probes for q in queries)), True, {})[0]

    def advance(
        self, queries: Sequence[Query], until: frozenset[str], last: bool, state: Arrays
    ) -> tuple[list[Arrays], Arrays | None]:
        origin, (half, widens, _) = self._origin, self._types
        runs = {
            n: Run(query.inputs, half and query.wide, query.probes)
            for n, query in enumerate(queries)
            if widens or not query.wide
        }
        with xla.compile_errors(CPU, origin.container.name):
            untouched, known = self._stock_reading() if self.fits_whole and runs else (None, {})
            weights = Weights({n: self._in_use(n, known) for n in self.weights})
            # Once --dtype has changed a weight, the untouched module computes something else.
            rounded = any(t.dtype != origin.weights[n].dtype for n, t in self.weights.items())
            whole = None if rounded or self.quantised else untouched
            inner = {n: run for n, run in runs.items() if not whole or run.probes}
            wanted = None if last else until - origin.conversions.keys()
            left = self._piecewise(list(inner.values()), weights, wanted, state) if inner else None
            for n, run in inner.items():
                for probe in origin.conversions.keys() & run.probes & until:
                    operand, dtype = origin.conversions[probe]
                    run.found[probe] = as_type(weights.read(operand), dtype, queries[n].wide)
            if whole:
                call = dataflow.one_call(whole, origin.declared, len(origin.outputs))
                again = [Run(run.inputs, run.wide) for run in runs.values()]
                stock_xla = StockXla(weights, exact_rounding=False)
                stock_xla.evaluate(call, self._arguments[: origin.declared], again)
                for run, ended in zip(runs.values(), again, strict=True):
                    run.found.update(zip(origin.outputs, ended.results, strict=True))
        return [runs[n].found if n in runs else {} for n in range(len(queries))], left

    def checksums(self, names: Collection[str] | None = None, last: bool = True) -> dict[str, str]:
        if last:
            _check_other_constants(self._origin)
        arrays = self._stock_reading()[1] if self.fits_whole else {}
        found = {}
        for name in (n for n in self.weights if n in arrays or names is None or n in names):
            progress.pulse()
            if name not in arrays and (parts := self._blocks(name)) is None:
                continue
            if name in arrays or name in self._origin.unpacked:
                found[name] = self._stored(name, arrays).checksum()
            else:
                found[name] = digests.checksum(map(as_bytes, parts or ()))
        return found

    def close(self) -> None:
        self._unpacked, self._substitutes = {}, {}

    def _in_use(self, name: str, known: Arrays) -> LazyTensor:
        if (other := self.quantised.get(name)) is None:
            return self._stored(name, known)
        if name not in self._origin.unpacked or isinstance(other, PackedTensor):
            return other
        if name not in self._substitutes:
            self._substitutes[name] = by_layers(other)
        return self._substitutes[name]

    def _stored(self, name: str, known: Arrays) -> LazyTensor:
        """A stack whose layers can't be read one at a time is read once, into a temporary file."""
        tensor, stacking = self.weights[name], self._origin.stacked.get(name)
        if name in known:
            return HeldTensor.of(restacked(HeldTensor.of(known[name]), stacking).read())
        if name not in self._origin.unpacked:
            return tensor
        if name not in self._unpacked:
            progress.pulse()
            stored = stock_readers.as_stored(self._origin.weights[name])
            if isinstance(stored, OrbaxTensor):
                tensor = stock_readers.StockTensor(tensor.dtype, tensor.shape, stored, name)
            elif self._blocks(name) is not None:
                tensor = _Blocks(tensor.dtype, tensor.shape, functools.partial(self._blocks, name))
            self._unpacked[name] = by_layers(restacked(tensor, stacking))
        return self._unpacked[name]

    def _shipped(self, name: str, values: Array) -> Array:
        return values.astype(dtypes.named(self.weights[name].dtype).numpy, copy=False)

    def _piecewise(
        self, runs: list[Run], weights: Weights[LazyTensor], until: Set[str] | None, state: Arrays
    ) -> Arrays | None:
        """To the end, or `until` those probes are found; then it gives the state to go on from."""
        origin, watched = self._origin, frozenset(probe for run in runs for probe in run.probes)
        if watched not in self._splits:
            with mlir.parsed(origin.module) as module:
                how = origin.arguments, memory.PIECE_BYTES, origin.loops, watched
                self._splits[watched] = pieces.split(module, *how)
        self._xla.weights = weights
        place = self._xla.evaluate(
            self._splits[watched],
            self._arguments,
            runs,
            start=_restore(runs, state) if state else None,
            enough=lambda: until is not None and all(until <= run.found.keys() for run in runs),
        )
        if place:
            return _saved(runs, place)
        for run in runs:
            for name, value, dtype in zip(origin.outputs, run.results, self._types[2], strict=True):
                run.found[name] = as_type(value, dtype, run.wide)
        return None

    def _stock_reading(self) -> tuple[bytes, Arrays]:
        """The untouched module, made callable, and the weights as stock libraries read them."""
        origin, source, invocation = self._origin, self._origin.container, self._origin.invocation
        arrays: Arrays = {}
        with mlir.context():
            module = load.parse_whole(source.span, source.name)
            written = load.constants_of(module)
            for name, payload in origin.lifted.items():
                if tensor := constants.value_of(written[origin.places[payload]]):
                    arrays[name] = self._shipped(name, tensor.read())
            module = load.as_stablehlo(module, source.name)
            main = entry.make_main(module, invocation.entry, source.name)
            if invocation.platform is not None:
                entry.fix_platform(main, invocation.platform, source.name)
            tuples.flatten_signature(main)
            entry.drop_results(main, invocation.dropped)
            untouched = mlir.to_bytecode(shapes.refine(module, invocation.shapes, source.name))
        for name in origin.bound:
            if (parts := self._blocks(name)) is not None:
                arrays[name] = stock_readers.joined(parts, self.weights[name].shape)
        return untouched, arrays

    def _blocks(self, name: str) -> Iterator[Array] | None:
        """A weight in the type that ships. None where no library but ours can read it."""
        found = _as_saved(self._origin, name, self.fits_whole)
        return None if found is None else (self._shipped(name, block) for block in found)


def _saved(runs: Sequence[Run], place: Place) -> Arrays:
    """Weights that are still unread are kept by name."""
    state, unread = Arrays(), []
    for number, run in enumerate(runs):
        own = {
            k: v.model_dump(mode="json") for k, v in run.values.items() if isinstance(v, Operand)
        }
        known = ((key, v) for key, v in run.values.items() if key not in own and v is not None)
        state |= {f"{number}/{key}": value for key, value in known}
        unread.append(own)
    return state | {"place": np.frombuffer(json.dumps([place, unread]).encode(), np.uint8)}


def _restore(runs: Sequence[Run], state: Arrays) -> Place:
    place, unread = json.loads(state["place"].tobytes())
    for number, (run, own) in enumerate(zip(runs, unread, strict=True)):
        weights = {
            key: (Moved if "moves" in each else Operand)(**each) for key, each in own.items()
        }
        values = {**weights, **dtypes.under(str(number), state)}
        run.values = {int(key): value for key, value in values.items()}
    return list(place)


def _check_other_constants(origin: ModuleOrigin) -> None:
    """Those that we decoded and that have no checksum in the bundle to be compared by.

    They stayed in the program, or were taken for copies of a weight.
    """
    weights = set(origin.lifted.values())
    for payload in (p for index, p in enumerate(origin.payloads) if index not in weights):
        theirs = digests.checksum(map(as_bytes, stock_constants.blocks(payload)))
        if payload.tensor.checksum() != theirs:
            where = f"the constant at byte {payload.written.offset}"
            raise ValidationError(
                f"validation failed at {where} of {origin.container.name}",
                "hloflow decodes it otherwise than MLIR's own parser does. Please report this.",
                status="failed",
                first_failure=where,
            )


def _as_saved(origin: ModuleOrigin, name: str, fits_whole: bool) -> Iterable[Array] | None:
    source, tensor = origin.container, stock_readers.as_stored(origin.weights[name])
    if name in origin.lifted:
        return stock_constants.blocks(origin.payloads[origin.lifted[name]])
    if name in source.arrays:
        return stock_readers.npy_blocks(tensor, source.arrays[name])
    if name in origin.bound and origin.checkpoint:
        return stock_readers.blocks(tensor, name)
    if name in source.captured:
        return _captured(source, name)
    if name in origin.bound:
        return _variable(source, name, fits_whole or tensor.nbytes <= memory.PIECE_BYTES)
    # The rest are so small that the stock parser read them from the skeleton.
    element = dtypes.named(tensor.dtype).numpy
    if isinstance(tensor, SplatTensor):
        return [np.tile(np.frombuffer(tensor.element, element), tensor.nbytes // element.itemsize)]
    assert isinstance(tensor, InlineTensor)
    return [np.frombuffer(tensor.data, element)]


def _variable(source: Container, name: str, fits: bool) -> Iterator[Array]:
    """TensorFlow reads only whole, local variables. For others, the CRC that it saved speaks."""
    prefix, key = files.join(source.name, VARIABLES), source.checkpoint_keys[name]
    if not fits or files.is_remote(prefix) or not importlib.util.find_spec("tensorflow"):
        element = dtypes.named(source.variables[name].dtype).numpy
        yield np.zeros(0, element)
        for block in TensorFlowCheckpoint(prefix).checked_blocks(key):
            yield np.frombuffer(block, element)
        return
    import tensorflow as tf

    try:
        yield np.asarray(tf.train.load_variable(prefix, key))
    except tf.errors.DataLossError:
        raise fails_checksum(key, prefix) from None


def _captured(source: Container, name: str) -> list[Array] | None:
    """A constant of TensorFlow's graph. The whole graph is under 2 GiB, and has no checksum."""
    proto = source.captured[name].read()
    if not importlib.util.find_spec("tensorflow"):
        raw = Message.of(proto).get(4).data()  # Plain bytes, which can at least be read again.
        element = dtypes.named(source.variables[name].dtype).numpy
        return [np.frombuffer(raw, element)] if raw else None
    import tensorflow as tf
    from tensorflow.core.framework.tensor_pb2 import TensorProto

    return [tf.make_ndarray(TensorProto.FromString(proto))]
