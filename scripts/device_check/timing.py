"""The steps that time a bundle on its device. Each gives its figures as it gets them."""

from __future__ import annotations

import copy
import functools
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import numpy as np

from benchmarks.generators import PROMPT, cold_start, median_gap
from hloflow.ir import mlir
from hloflow.ir.partition.join import Edge, join
from hloflow.ir.rewrite import edges
from hloflow.runtime import load, xla
from hloflow.runtime.generate import session
from hloflow.runtime.generate.sampling import Sampling
from hloflow.runtime.runner import LoadedBundle
from hloflow.runtime.targets.target import CPU, find_target
from hloflow.runtime.xla.compiler import load_as_written
from hloflow.spec import dtypes
from hloflow.spec.generation import IDS, LOGITS, POSITIONS, with_role
from hloflow.spec.sizes import GIB, MIB
from hloflow.spec.wiring import operands
from scripts.device_check.kinds import LARGE_SOURCE
from scripts.device_check.processes import Result

_ROUNDS, _TOKENS = 3, 48

Decode = Callable[[], Iterator[int]]


def loading(target: str, kind: str) -> Iterator[Result]:
    """The stored executables; the same programs from an empty cache; and then from that."""
    device = xla.devices_of(find_target(target))[0]
    jax.jit(lambda x: x + 1)(jax.device_put(1.0, device)).block_until_ready()  # Starts both up.
    for name in ("load_seconds", "compile_seconds", "cached_seconds"):
        loaded = load(kind, target=target, executables=name == "load_seconds")
        started = time.perf_counter()
        for each in loaded.manifest.executables:
            loaded.executable(each.program)
        yield {name: since(started)}


def decoding(target: str, kind: str) -> Iterator[Result]:
    """A token's time as the runtime decodes, and with each of its choices made the other way."""
    loaded, designs = _loaded(target, kind), _staged_designs(target, kind)
    if len({tuple(decode()) for decode in designs.values()}) > 1:
        yield {"error": f"the same executables give other tokens among {', '.join(designs)}"}
        return
    stages = loaded.manifest.functions[with_role(loaded.manifest.functions, "decode")].stages
    multiplied = {a for stage in stages[1:] for a in stage.weights.values()}  # Not the embedding.
    yield {
        **_in_turns(designs, loaded),
        "bytes_a_token": loaded.bundle.weights.bytes_of(multiplied),
        "copy_bytes_a_second": _copy_rate(target),
    }


def whole_programs(target: str, kind: str) -> Iterator[Result]:
    """The same weights under one program: with our rewrites, and as `jax.jit` would compile it."""
    loaded, found = _loaded(target, kind), find_target(target)
    name = with_role(loaded.manifest.functions, "decode")
    program, products = _joined(loaded, name), loaded.manifest.job.products
    tuned = {"xla_gpu_enable_triton_gemm": True} if found.gpu else {}
    designs, devices = _staged_designs(target, kind), xla.devices_of(found)[:1]
    for design, build in {
        "joined": lambda: xla.compile_and_load(program, found, devices, products),
        "whole_jit": lambda: load_as_written(program, found, **tuned),
    }.items():
        started, whole = time.perf_counter(), build()
        yield {f"{design}_compile_seconds": since(started)}
        designs[design] = functools.partial(_decode_whole, loaded, name, whole)
        yield _in_turns(designs, loaded)


def starting(target: str, kind: str) -> Iterator[Result]:
    """From a new process, beside transformers. This process must not have taken the device."""
    source, found = LARGE_SOURCE.resolve(), find_target(target)
    _read_seconds(Path(kind, "weights"))  # Each side's files are then in the page cache.
    ours = cold_start("ours", kind, target)
    yield {
        "read_seconds": _read_seconds(Path(kind, "weights")),
        "first_token_seconds": round(ours.first_token, 3),
        "second_token_seconds": round(ours.second_token, 3),
    }
    if not found.tpu:  # PyTorch would run on the CPU there.
        _read_seconds(source)
        theirs = cold_start("theirs", str(source), "bfloat16", found.platform)
        yield {
            "transformers_first_token_seconds": round(theirs.first_token, 3),
            "transformers_token_ms": round(1000 * theirs.each_token, 3),
        }


def since(started: float) -> float:
    return round(time.perf_counter() - started, 3)


@functools.cache
def _loaded(target: str, kind: str) -> LoadedBundle:
    return load(kind, target=target)


def _staged_designs(target: str, kind: str) -> dict[str, Decode]:
    """They all share one copy of the weights."""
    loaded, designs = _loaded(target, kind), dict[str, Decode]()
    for name, each in (("executable_per_stage", True), ("shared_executable", False)):
        variant = copy.copy(loaded)
        variant.loads_each_stage, variant._bound = each, {}
        designs[name] = functools.partial(session.greedy, variant, PROMPT, _TOKENS)
    designs["choice_on_host"] = functools.partial(_choose_on_host, loaded)
    return designs


def _choose_on_host(loaded: LoadedBundle) -> Iterator[int]:
    """As with any penalty or sampling. This one bans a token that no model has."""
    sampling = Sampling(max_new_tokens=_TOKENS, suppress_tokens=(-1,))
    [text] = session.continuations(loaded.manifest, [PROMPT], sampling)
    return (text.tokens[-1] for _ in session.extend(loaded, [text]))


def _joined(loaded: LoadedBundle, name: str) -> bytes:
    """It takes the function's inputs and then its weights, and gives the logits and the state."""
    function = loaded.manifest.functions[name]
    edge = Edge(operands(function.inputs, function.weights), [LOGITS, *function.carried])
    programs = {stage.program: loaded.bundle.program(stage.program) for stage in function.stages}
    inputs = [spec.name for spec in function.inputs]
    with mlir.context():
        module = join(function, programs, loaded.bundle.weights, edge)
        edges.donate(module, {inputs.index(n): at for at, n in enumerate(function.carried, 1)})
        return mlir.to_bytecode(module)


def _decode_whole(loaded: LoadedBundle, name: str, whole: xla.Loaded) -> Iterator[int]:
    function = loaded.manifest.functions[name]
    weights = [loaded.weight(operand) for operand in operands((), function.weights)]
    given = {
        spec.name: whole.place(0, np.ones(spec.shape, dtypes.named(spec.dtype).numpy))
        for spec in function.inputs
    }
    for slot in range(_TOKENS):
        given[POSITIONS] = whole.place(0, np.full((1, 1), slot, np.int64))
        logits, *state = whole([*given.values(), *weights])
        given.update(zip(function.carried, state, strict=True))
        given[IDS] = loaded.likeliest(logits)
        yield xla.to_host(given[IDS]).item()


def _in_turns(designs: dict[str, Decode], loaded: LoadedBundle) -> Result:
    """The median milliseconds from one token to the next, for each and for the runtime's own."""
    rounds = [
        [median_gap([time.perf_counter() for _ in decode()]) for decode in designs.values()]
        for _ in range(_ROUNDS)
    ]
    medians = map(statistics.median, zip(*rounds, strict=True))
    times = {name: round(1000 * each, 3) for name, each in zip(designs, medians, strict=True)}
    own = "executable_per_stage" if loaded.loads_each_stage else "shared_executable"
    return {"token_ms": times[own], "designs_ms": times}


def _copy_rate(target: str) -> int:
    """The bytes that the device reads and writes in a second, as it passes over a large array."""
    found, passes = find_target(target), 10
    size = 256 * MIB if found == CPU else GIB
    array = jax.device_put(np.zeros(size // 4, np.uint32), xla.devices_of(found)[0])
    step, best = jax.jit(lambda x: x + 1, donate_argnums=0), 0.0
    for _ in range(_ROUNDS):
        started = time.perf_counter()
        for _ in range(passes):
            array = step(array)
        array.block_until_ready()
        best = max(best, 2 * size * passes / (time.perf_counter() - started))
    return round(best)


def _read_seconds(folder: Path) -> float:
    started, buffer = time.perf_counter(), bytearray(16 * MIB)
    for path in folder.glob("*.safetensors"):
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass
    return since(started)
