"""Plan: stages, shards, compile jobs and projected memory, from a model and the options alone."""

from __future__ import annotations

from dataclasses import replace

from hloflow.runtime.arguments import require_static
from hloflow.runtime.targets.target import find_targets
from hloflow.spec.errors import DoesNotFitError, InputError
from hloflow.spec.manifest import products_for
from hloflow.spec.wiring import all_stages
from hloflow.storage.bundle.shards import pack
from hloflow.storage.bundle.weights import STORES
from hloflow.storage.tensors.packed import as_parts, packed_among
from hloflow.storage.tensors.weights import Weights
from hloflow.tasks.base.executables import compile_jobs
from hloflow.tasks.base.job import Job
from hloflow.tasks.base.model import Model, Reference, StoredValues
from hloflow.tasks.base.process import progress
from hloflow.tasks.sources.reference.references import reference_for
from hloflow.tasks.steps.plan.costs import weight_splits
from hloflow.tasks.steps.plan.layouts import Arrangement, LayoutSearch
from hloflow.tasks.steps.plan.plan import Plan
from hloflow.tasks.steps.plan.programs import cut_cached
from hloflow.tasks.steps.plan.projection import project
from hloflow.tasks.steps.quantise.planning import plan_quantising
from hloflow.tasks.steps.quantise.quantising import Quantising


def make_plan(model: Model, job: Job, dest: str | None = None) -> Plan:
    """A plan with no `dest` can be shown or compared, but not carried out.

    It takes the compiler's memory figures when --devices asks for a fit.
    """
    model, quantising, search = _search(model, job, dest)
    return _plan(model, job, search.choose(measure=bool(job.options.devices)), quantising)


def preview(model: Model, job: Job, measure: bool) -> tuple[Plan, DoesNotFitError | None]:
    """A plan even where the devices can't hold the model, and then the error that says so."""
    model, quantising, search = _search(model, job, None)
    placed = search.choose_or_show(measure)
    return _plan(model, job, placed, quantising), placed.refusal


def _search(
    model: Model, job: Job, dest: str | None
) -> tuple[Model, Quantising | None, LayoutSearch]:
    options = job.options
    if find_targets(options.target) or not options.no_validate:
        for function in model.functions.values():
            require_static(function.inputs)
    if quantising := plan_quantising(model, job, dest):
        model = replace(model, weights={**model.weights, **quantising.packed()})
    programs = model.programs or cut_cached(model.functions, job, packed_among(model.weights))
    if programs.kernels and not options.no_validate:
        raise InputError(
            f"the module has kernels that only an accelerator runs: {', '.join(programs.kernels)}",
            "It can't be validated on a CPU. Convert it for that --target with --no-validate.",
        )
    return model, quantising, LayoutSearch(model, programs, job)


def _plan(model: Model, job: Job, placed: Arrangement, quantising: Quantising | None) -> Plan:
    options, targets, programs = job.options, find_targets(job.options.target), placed.programs
    used = (name for function in programs.functions.values() for name in function.weights)
    # In order of use, so that running the bundle reads each shard once, front to back.
    stored = as_parts(model.weights)
    packed = {name: tensor.packing for name, tensor in packed_among(model.weights).items()}
    weights = {name: stored[name] for name in (*used, *stored)}
    splits = weight_splits(programs, weights)
    taken = {a for stage in all_stages(programs.functions) for a in stage.weights.values()}
    sizes = {a: Weights(weights).bytes_of([a]) for a in taken if a.count}
    stacks = (a.names for a, size in sizes.items() if options.shard_holds(size))
    shards = STORES[options.store].lay_out(pack(weights, options.shard_size, stacks))
    products = products_for(options.matmul_precision, model.frontend)
    reference = _reference(model, quantising)
    progress.report("read", finished=True)
    return Plan(
        job=job,
        source_kind=model.kind,
        frontend=model.frontend,
        programs=programs,
        weights=weights,
        packed=packed,
        stacked=model.stacked,
        buffers=model.buffers,
        shards=tuple(
            replace(s, splits={n: splits[n] for n in s.tensors if n in splits}) for s in shards
        ),
        compile_jobs=compile_jobs(programs, targets, products, placed.compiled),
        reference=reference,
        assets=model.assets,
        notes=(*model.notes, *placed.notes, *(quantising.notes if quantising else ())),
        warnings=(*placed.warnings, *(quantising.warnings if quantising else ())),
        layout=placed.layout,
        splits=splits,
        fits=placed.fits,
        projection=project(programs, weights, reference, options, bool(packed), quantising).replace(
            whole_loops=model.whole_loops
        ),
        quantising=quantising,
        quantised=model.quantised,
        quality=model.quality,
        left_out=dict(model.left_out.checksums) if model.left_out else None,
    )


def _reference(model: Model, quantising: Quantising | None) -> Reference | StoredValues | None:
    if not quantising:
        return reference_for(model)
    unquantised = reference_for(replace(model, weights=quantising.weights))
    assert isinstance(unquantised, Reference)
    return quantising.applied_to(unquantised)


def announce(plan: Plan) -> None:
    """Report how much there is to stream and to compile."""
    if plan.shards:
        progress.report("stream", total=plan.weight_bytes, unit="bytes")
    if count := len(plan.compile_jobs):
        progress.report("compile", total=count, unit="executables")
