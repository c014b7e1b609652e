"""A StableHLO source as a `Model`."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from hloflow.ir import edits, effects, mlir, stacks
from hloflow.ir.mlir import Module, Op
from hloflow.ir.read import entry, names, ranges, shapes, symbols
from hloflow.ir.read.lift import lift
from hloflow.ir.read.load import load
from hloflow.ir.rewrite import edges, inline, tuples
from hloflow.ir.rewrite.multiplied import multiplied
from hloflow.spec import dtypes
from hloflow.spec.errors import InputError, some
from hloflow.spec.options import Options
from hloflow.spec.signature import TOKEN, TensorSpec, plain_name
from hloflow.spec.wiring import Operand, State
from hloflow.tasks.base.model import Function, Model, ReadRequest, Transforms, shipped_type
from hloflow.tasks.base.origin import Container, Invocation, ModuleOrigin
from hloflow.tasks.base.process import progress
from hloflow.tasks.sources.read.leftovers import account_for
from hloflow.tasks.sources.read.several.functions import Read, chosen, read_functions
from hloflow.tasks.sources.read.stablehlo.binding import BoundWeights, bind
from hloflow.tasks.sources.read.stablehlo.containers import functions_in, opened, refused_signatures
from hloflow.tasks.sources.read.stablehlo.layering import by_layer
from hloflow.tasks.sources.read.stablehlo.saved_model import changes_state

_NOT_TRAINED = re.compile(
    r"(^|[./])(batch_stats[./]|((running_|moving_)?(mean|var|variance)|inv_freq)([./]value)?(:0)?$)"
)


@dataclass(frozen=True)
class _Declaration:
    """The entry function as the source declares it."""

    arguments: list[TensorSpec]
    outputs: list[str]
    tokens: int
    """How many of the first arguments JAX added to order its effects."""


class _SeveralError(Exception):
    """Its arguments are the functions of a module, which only parsing it could show."""


def read(request: ReadRequest) -> Model:
    """Every function of the source, at each of its sizes."""
    url, wanted, read_before = request.source, request.options.entry, set[str]()

    def reads(functions: Mapping[str, tuple[str, str | None]]) -> dict[str, Read]:
        def one(place: str, name: str | None, own: ReadRequest) -> Model:
            again = place in read_before
            read_before.add(place)
            own = replace(own, source=place, options=own.options.replace(entry=name))
            return read_function(own, again=again)

        return {key: functools.partial(one, *found) for key, found in functions.items()}

    if listed := functions_in(url):
        found = {name: listed[name] for name in chosen(listed, wanted, url)}
        refused = {} if wanted else refused_signatures(url, list(found)[1:])
        found = {name: each for name, each in found.items() if name not in refused}
        [(place, own), *others] = found.values()
        model = read_functions(reads(found if others or not own else {"": (place, own)}), request)
        notes = (f"The signature {name} is left out: {why}" for name, why in refused.items())
        return replace(model, notes=(*model.notes, *notes))
    names: Sequence[str] = [name.strip() for name in wanted.split(",")] if wanted else []
    try:
        if not names[1:]:
            return read_functions(reads({"": (url, wanted)}), request)
    except _SeveralError as several:
        names = several.args
    return read_functions(reads({name.removeprefix("@"): (url, name) for name in names}), request)


def read_function(request: ReadRequest, *, again: bool = False) -> Model:
    """One function, at the last of each dimension's sizes."""
    with opened(request) as source:
        try:
            with mlir.context():
                return _read_module(source, request, again)
        except (UnicodeDecodeError, RuntimeError) as error:
            # MLIR's strings are any bytes, and its bindings fail on one that isn't UTF-8.
            if isinstance(error, RuntimeError) and "conversion error" not in str(error):
                raise
            raise InputError(
                f"{source.name} has a name that isn't UTF-8 text", "It is damaged. Export it again."
            ) from None


def _read_module(source: Container, request: ReadRequest, again: bool) -> Model:
    options, notes = request.options, list[str]()
    progress.report("read", doing="scanning the export")
    loaded = load(source.span, source.name, again=again)
    progress.report("read", doing="finding its weights and layers")
    module = loaded.module
    # A SavedModel's --entry names one of its signatures.
    found = entry.choose_entries(module, None if source.outputs else options.entry, source.name)
    if found[1:] and not (source.outputs or request.among):
        raise _SeveralError(*found)
    if found[1:] and found[0] != mlir.ENTRY:
        raise InputError(
            f"{source.name} has several functions and no main: {some(found, 10)}",
            "In a folder, each file holds one function. Or name this file as the source.",
        )
    name = found[0]
    donated = entry.donations(mlir.functions(module)[name])
    main = entry.make_main(module, name, source.name)
    inline.callees_first(module, source.name)
    platform = None
    if len(source.platforms) > 1 or entry.takes_platform_index(main):
        platform = _platform(source.platforms, options, notes)
        entry.fix_platform(main, platform, source.name)
    tuples.flatten_signature(main)
    signature = _signature(module, source)
    binding = _bind(module, signature, source, request)
    signature = _with_plain_inputs(signature, binding)
    inputs_named = {spec.name for spec in signature.arguments}
    asked = {n if n in inputs_named else plain_name(n): s for n, s in options.shapes.items()}
    sized, sizes = dict[str, tuple[int, ...]](), dict[str, int]()
    if options.size and not _container_shapes(signature, source):
        symbolic = symbols.symbolic_shapes(module, signature.arguments)
        sized, sizes = symbols.with_sizes(symbolic, options.sizes, source.name)
    wanted = _container_shapes(signature, source) | asked | sized
    fixed = shapes.choose_shapes(signature.arguments, wanted)
    module = shapes.refine(module, fixed, source.name)

    main, order = _flatten(module, source.name, has_platforms=platform is not None)
    dropped = _unchanged_state(main, source, signature.tokens)
    entry.drop_results(main, dropped)
    results = [name for n, name in enumerate(signature.outputs) if n not in dropped]
    taken = [*binding.weights, *(spec.name for spec in signature.arguments)]
    lifted = lift(module, order, loaded.payloads, options.min_lift_bytes, taken)
    inline.merge_equal_functions(module, order)
    stacks.convert_after_slicing(main)
    names.name_ops(main)
    declared = [
        Operand(kind="weight", name=binding.keys[spec.name])
        if spec.name in binding.keys
        else Operand(kind="input", name=spec.name)
        for spec in signature.arguments
    ]
    arguments = [*declared, *(Operand(kind="weight", name=weight.name) for weight in lifted)]
    weights = binding.weights | {weight.name: weight.tensor for weight in lifted}
    inputs, returned = _inputs(main, arguments), edits.terminator(mlir.body(main)).operands
    outputs = tuple(mlir.spec_of(n, value.type) for n, value in zip(results, returned, strict=True))

    if calls := dict.fromkeys(e.name for e in effects.in_order(module) if e.host):
        notes.append(
            f"It calls its host ({some(calls)}). Validation answers with stand-ins; "
            "to run it, pass load(..., callbacks=...)."
        )
    rolled = mlir.to_bytecode(module)
    layering = by_layer(module, arguments, weights)
    castable = frozenset(weights) - _untrained(module, layering.arguments, binding, options)
    asked_of = dict.fromkeys(castable, options.weight_dtype)
    shipped = {name: shipped_type(t.dtype, asked_of.get(name)) for name, t in weights.items()}
    conversions = edges.store_weights_as(main, layering.arguments, shipped)
    module.operation.verify()
    origin = ModuleOrigin(
        container=source,
        invocation=Invocation(name, platform, fixed, dropped),
        module=rolled,
        arguments=tuple(arguments),
        declared=len(declared),
        outputs=tuple(results),
        loops=layering.loops,
        layered=layering.layered,
        stacked=layering.stacked,
        largest_whole=layering.largest_whole,
        conversions=conversions,
        weights=weights,
        payloads=loaded.payloads,
        lifted={weight.name: weight.payload for weight in lifted if weight.payload is not None},
        places=loaded.origins,
        checkpoint=options.checkpoint,
        bound=frozenset(binding.weights),
    )
    function = Function(
        mlir.to_bytecode(module), layering.arguments, inputs, outputs, ignored=source.ignored
    )
    taken_by = dict(enumerate(signature.arguments, platform is not None))
    state = (
        State(name=signature.outputs[result], holds="other", input=taken_by[at].name)
        for at, result in donated.items()
        if at in taken_by and result in range(len(signature.outputs)) and result not in dropped
    )
    function = replace(function, sizes=sizes, state=tuple(state))
    trained = origin.bound if options.checkpoint else frozenset()
    return Model(
        kind=source.kind or loaded.kind,
        functions={name: function},
        weights=layering.weights,
        stacked=layering.stacked,
        origin=origin,
        transforms=Transforms(castable=castable, trained=trained),
        whole_loops=layering.whole_loops,
        unused=binding.unused,
        notes=(*notes, *layering.whole_loops, *binding.notes),
    )


def _untrained(
    module: Module, arguments: Sequence[Operand], binding: BoundWeights, options: Options
) -> set[str]:
    """What --dtype doesn't round: statistics, and the tables beside a checkpoint's weights."""
    if options.weight_dtype not in dtypes.HALF_PRECISION:
        return set()
    names = {at: each.name for at, each in enumerate(arguments) if each.kind == "weight"}
    constants = {*names.values()} - binding.weights.keys() if binding.weights else set()
    tables = constants and constants - multiplied(module, names)
    return tables | {name for name in names.values() if _NOT_TRAINED.search(name)}


def _platform(platforms: Sequence[str], options: Options, notes: list[str]) -> int:
    """The platform whose code is kept: the CPU's where it must be validated there."""
    targets = [target.partition(":")[0] for target in options.target]
    wished = [*targets, "cpu"] if options.no_validate else ["cpu", *targets]
    index = next((platforms.index(name) for name in wished if name in platforms), 0)
    kept = platforms[index] if platforms else "the first"
    notes.append(f"The module was exported for several platforms; the code for {kept} is kept.")
    return index


def _signature(module: Module, source: Container) -> _Declaration:
    main = mlir.main(module)
    values = list(mlir.body(main).arguments)
    tokens = sum("jax.token" in listed for listed in edits.argument_attributes(main))
    count = len(values) - tokens
    if any("jax.const" in listed for listed in edits.argument_attributes(main)):
        raise InputError(
            f"{source.name} lacks constants that its function closes over: JAX kept their values, "
            "and left arguments in their place",
            "Export it with jax.export, or lower it with JAX_EMBEDDED_CONSTANTS_MAX_BYTES=-1.",
        )
    if source.outputs and count != len(source.inputs) + len(source.bound):
        raise InputError(
            f"{source.name} passes {len(source.inputs) + len(source.bound)} values to a module "
            f"that takes {count}",
            "Save the model again with a recent jax2tf or torch_xla.",
        )
    places = source.positions if len(source.positions or ()) == count else None
    own = names.argument_names(module)[tokens:]
    given = [None] * tokens + [source.inputs.get(index, name) for index, name in enumerate(own)]
    fallbacks = [f"token{n}" for n in range(tokens)] + [f"arg{n}" for n in places or range(count)]
    complete = names.complete(given, fallbacks)

    skipped = sum("jax.token" in listed for listed in edits.result_attributes(main))
    own = names.result_names(main)[skipped:]
    results = [None] * skipped + [source.outputs.get(index, name) for index, name in enumerate(own)]
    fallbacks = [f"token_out{n}" for n in range(skipped)] + [f"out{n}" for n in range(len(own))]
    return _Declaration(
        [mlir.spec_of(name, value.type) for name, value in zip(complete, values, strict=True)],
        names.complete(results, fallbacks),
        tokens,
    )


def _with_plain_inputs(signature: _Declaration, binding: BoundWeights) -> _Declaration:
    """Inputs are spelt as outputs are, unless two would then have one name."""
    specs = signature.arguments
    plain = [s if s.name in binding.keys else s.replace(name=plain_name(s.name)) for s in specs]
    distinct = len({spec.name for spec in plain}) == len(specs)
    return replace(signature, arguments=plain) if distinct else signature


def _container_shapes(signature: _Declaration, source: Container) -> dict[str, tuple[int, ...]]:
    """A SavedModel's signature may fix dimensions that its module leaves open."""
    specs = list(enumerate(signature.arguments[signature.tokens :]))
    dynamic = {index: spec.name for index, spec in specs if spec.static_shape is None}
    known = dynamic.keys() <= source.shapes.keys()
    return {name: source.shapes[index] for index, name in dynamic.items()} if known else {}


def _bind(
    module: Module, signature: _Declaration, source: Container, request: ReadRequest
) -> BoundWeights:
    options = request.options
    if source.bound and options.checkpoint and not source.arrays:
        raise InputError(
            f"{source.name} has its own variables, so --checkpoint has nothing to bind",
            "Convert it without --checkpoint, then give the bundle the new weights.",
        )
    if options.mapping and not options.checkpoint:
        raise InputError("--mapping needs the weights that it names", "Add --checkpoint.")
    specs = signature.arguments[signature.tokens :]
    given = BoundWeights({}, {}, ())
    if options.checkpoint:
        free = [spec for index, spec in enumerate(specs) if index not in source.bound]
        scopes = zip(signature.arguments, names.argument_scopes(module), strict=True)
        given = bind(free, options.checkpoint, request, {s.name: own for s, own in scopes})
    for index, key in source.bound.items():
        spec, tensor = specs[index], source.variables[key]
        if (spec.dtype, spec.shape) != (tensor.dtype, tensor.shape):
            raise InputError(
                f"the variable {key} of {source.name} is "
                f"{dtypes.describe(tensor.dtype, tensor.shape)}, "
                f"but its module takes {dtypes.describe(spec.dtype, spec.shape)}",
                "The graph and the variables come from different saves. Save the model again.",
            )
    keys = {specs[index].name: key for index, key in source.bound.items()}
    weights = {**given.weights, **source.variables}
    if request.among:
        return BoundWeights(
            given.keys | keys, weights, given.notes, {**given.unused, **source.unused}
        )
    notes = account_for(
        source.unused,
        options.leave_out,
        source.name,
        user="its signature",
        advice="Check that the signature calls the whole model.",
        known={name: kind for name, kind in source.unused.items() if kind},
    )
    return BoundWeights(given.keys | keys, weights, (*given.notes, *notes))


def _unchanged_state(main: Op, source: Container, tokens: int) -> frozenset[int]:
    """The results that are no outputs, and only go back to the variables that they came from."""
    given, returned = mlir.body(main).arguments, edits.terminator(mlir.body(main)).operands
    pairs = ((returned[tokens + result], n) for result, n in source.assigned.items())
    if changed := [
        n for value, n in pairs if not entry.is_handed_through(value, given[tokens + n])
    ]:
        raise changes_state(source, changed)
    return frozenset(tokens + result for result in source.assigned.keys() - source.outputs.keys())


def _flatten(module: Module, name: str, *, has_platforms: bool) -> tuple[Op, list[str]]:
    """`main` with its calls inlined, and the module's functions with each after those it uses."""
    inline.inline_calls(module)
    for function in mlir.functions(module).values():
        if has_platforms:
            inline.inline_known_branches(function)
        tuples.fold_tuples(function)
    functions = mlir.functions(module)
    order = inline.callees_first(module, name) if len(functions) > 1 else [mlir.ENTRY]
    mlir.run_passes(module, "symbol-dce")
    return functions[mlir.ENTRY], order


def _inputs(main: Op, arguments: Sequence[Operand]) -> tuple[TensorSpec, ...]:
    specs = []
    for value, operand in zip(mlir.body(main).arguments, arguments, strict=True):
        if operand.kind != "input":
            continue
        spec = mlir.spec_of(operand.name, value.type)
        kind = dtypes.named(spec.dtype).kind if spec.dtype != TOKEN else None
        if kind in ("bool", "int", "uint") and "mask" in spec.name.lower() and spec.shape:
            spec = spec.replace(mask=True)
        elif kind in ("int", "uint"):
            spec = spec.replace(limit=ranges.index_limit(value), holds=ranges.content_of(value))
        specs.append(spec)
    return tuple(specs)
