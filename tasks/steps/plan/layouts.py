"""Choosing a layout, and answering whether it fits each target's devices."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from hloflow.runtime.targets.target import Target, find_targets
from hloflow.spec.errors import DoesNotFitError, InputError, OverfullError, first_line
from hloflow.spec.layout import MOST_DEVICES, Layout
from hloflow.spec.manifest import Memory, products_for
from hloflow.spec.sizes import format_size
from hloflow.storage.tensors.packed import as_parts, packed_among
from hloflow.tasks.base.executables import CompileJob, build, compile_jobs
from hloflow.tasks.base.job import Job
from hloflow.tasks.base.model import Model, Programs
from hloflow.tasks.base.process import child, progress
from hloflow.tasks.steps.plan import placement
from hloflow.tasks.steps.plan.costs import stage_costs
from hloflow.tasks.steps.plan.placement import Cost, Fit
from hloflow.tasks.steps.plan.programs import cut_functions
from hloflow.tasks.steps.plan.tensor_parallel import split_programs

_SPLITS_TRIED = (1, 2, 4, 8, 16, 32)
_SMALLER = "lower --batch or --seq-len, or choose a smaller --dtype or a larger --target"


@dataclass(frozen=True)
class Arrangement:
    """A model's programs on a layout."""

    programs: Programs
    layout: Layout
    fits: tuple[Fit, ...]
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
    compiled: frozenset[tuple[str, str]]
    """The targets and programs that the search compiled, which are now in the cache."""
    refusal: DoesNotFitError | None = None
    """Why it can be shown but not converted, and what would fit."""


@dataclass
class _Variant:
    """The programs for one size of group."""

    programs: Programs
    costs: Mapping[str, Sequence[Cost]]
    notes: tuple[str, ...]
    figures: dict[str, dict[str, Memory]] = field(default_factory=dict)
    overfull: set[str] = field(default_factory=set)
    """The targets whose compiler found a stage too large."""

    @property
    def stages(self) -> list[Cost]:
        return [cost for costs in self.costs.values() for cost in costs]

    @property
    def most_groups(self) -> int:
        return max(map(len, self.costs.values()))


class LayoutSearch:
    def __init__(self, model: Model, programs: Programs, job: Job) -> None:
        self._model, self._programs, self._job = model, programs, job
        self._targets = find_targets(job.options.target)
        self._limited = [target for target in self._targets if target.memory_bytes]
        self._variants: dict[int, _Variant] = {}
        self._compiled: set[tuple[str, str]] = set()
        self._overfull: DoesNotFitError | None = None
        """The compiler's error for the last stage that no single group could hold."""

    def choose(self, measure: bool) -> Arrangement:
        """Without `measure`, a target is compiled for its figures only if its fit is unsure."""
        asked, own = self._job.options, self._programs.partitions
        if own > 1 and asked.tensor_parallel not in (None, own):
            raise InputError(
                f"--tensor-parallel can't be {asked.tensor_parallel}: the source is already "
                f"split over {own} devices, and its own annotations are kept",
                "Leave the option out, or convert a source that isn't split.",
            )
        size = asked.tensor_parallel or own
        if asked.devices == "auto":
            layout = self._smallest((size,) if asked.tensor_parallel else _SPLITS_TRIED)
            if layout is None:
                raise self._refusal(self._place(size, size), "any number of devices")
        else:
            layout = self._place(asked.devices or size, size)
        variant = self._variant(layout.tensor_parallel)
        fits = [self._checked(layout, target, measure) for target in self._targets]
        warnings = tuple(each for fit in fits for each in _warnings(fit, layout))
        return Arrangement(
            variant.programs,
            layout,
            tuple(fits),
            variant.notes,
            warnings,
            frozenset(self._compiled),
        )

    def choose_or_show(self, measure: bool) -> Arrangement:
        """Where `choose` refuses, the layout that its error names, by the figures so far."""
        try:
            return self.choose(measure)
        except DoesNotFitError as error:
            refusal, asked = error, self._job.options
        size = asked.tensor_parallel or self._programs.partitions
        layout = self._place(asked.devices if isinstance(asked.devices, int) else size, size)
        variant, estimate = self._variant(size), self._programs.working_bytes()
        fits = tuple(
            self._fit(layout, target, variant.figures.get(target.name, estimate)).replace(
                overfull=target.name in variant.overfull
            )
            for target in self._targets
        )
        compiled = frozenset(self._compiled)
        return Arrangement(variant.programs, layout, fits, variant.notes, (), compiled, refusal)

    def _variant(self, size: int) -> _Variant:
        if size not in self._variants:
            programs, notes = self._programs, tuple[str, ...]()
            if size != programs.partitions:
                doing = f"splitting the model over {size} devices"
                progress.report("read", doing=doing)
                asked = programs, size, self._model.whole_loops
                programs, notes = child.call(split_programs, *asked, doing=doing)
            costs = stage_costs(programs, as_parts(self._model.weights))
            self._variants[size] = _Variant(programs, costs, notes)
        return self._variants[size]

    def _place(self, devices: int, size: int) -> Layout:
        if devices % size:
            raise InputError(
                f"--devices {devices} isn't a multiple of {size}, the devices that each stage is "
                "split over",
                f"It counts all of them: use {math.ceil(devices / size) * size}, or auto.",
            )
        groups, functions = devices // size, self._model.functions
        stages = max(len(function.stages) for function in self._programs.functions.values())
        whole = functions and not any(function.repeats for function in functions.values())
        if groups > stages and whole and not self._job.options.stages:
            asked = functions, groups, packed_among(self._model.weights)
            self._programs = child.call(cut_functions, *asked, doing="cutting the model")
            self._variants.clear()
        variant = self._variant(size)
        if groups > variant.most_groups:
            more = "Raise --stages, or use" if functions else "Use"
            raise InputError(
                f"--devices {devices} needs at least {groups} stages, and the model has "
                f"{variant.most_groups}",
                f"{more} at most {variant.most_groups * size} devices, or more --tensor-parallel.",
            )
        return placement.place(variant.costs, devices, size)

    def _fit(self, layout: Layout, target: Target, figures: Mapping[str, Memory] | int) -> Fit:
        costs = self._variant(layout.tensor_parallel).costs
        return Fit(
            target=target.name,
            memory_bytes=target.memory_bytes,
            hosts=placement.hosts_for(layout.devices, target.devices_per_host),
            measured=not isinstance(figures, int),
            loads=placement.device_loads(costs, layout, target.memory_bytes, figures),
        )

    def _estimated(self, layout: Layout, target: Target) -> Fit:
        return self._fit(layout, target, self._programs.working_bytes())

    def _measured(self, layout: Layout, target: Target) -> Fit:
        variant = self._variant(layout.tensor_parallel)
        if target.name not in variant.figures:
            products = products_for(self._job.options.matmul_precision, self._model.frontend)
            jobs = compile_jobs(variant.programs, [target], products)
            variant.figures[target.name] = {job.key: self._figures(job, variant) for job in jobs}
        return self._fit(layout, target, variant.figures[target.name])

    def _figures(self, work: CompileJob, variant: _Variant) -> Memory:
        progress.report("read", doing=f"measuring {work.stage} on {work.target.name}")
        try:
            built, fresh = build(work, self._job)
        except OverfullError:
            variant.overfull.add(work.target.name)
            raise
        if fresh:
            self._compiled.add((work.target.name, work.key))
        return built.memory

    def _checked(self, layout: Layout, target: Target, measure: bool) -> Fit:
        """With --devices all the weights must fit at once; without, one stage's at a time."""
        resident, capacity = self._job.options.devices is not None, target.memory_bytes
        stages = self._variant(layout.tensor_parallel).stages
        where = f"{layout.devices} device{'s' * (layout.devices > 1)} of {target.name}"
        if resident and not self._fit(layout, target, 0).fits:
            raise self._refusal(layout, where, target)
        largest = max(stages, key=lambda cost: cost.argument_bytes)
        if capacity and largest.argument_bytes > capacity:
            overfull = target.overfull(f"the stage {largest.name}", largest.argument_bytes)
            raise _advised(overfull, *self._advice(layout))
        fit = self._estimated(layout, target)
        if measure or (resident and not fit.fits and target.installed):
            try:
                fit = self._measured(layout, target)
            except OverfullError as error:
                raise _advised(error, *self._advice(layout)) from None
        if resident and not fit.fits:
            raise self._refusal(layout, where, target)
        return fit

    def _candidates(self, sizes: Sequence[int]) -> Iterator[Layout]:
        """Layouts with room for the weights, fewest devices first, and then least splitting."""
        own = self._programs.partitions
        sizes = (own,) if own > 1 else sizes
        capacity = min((target.memory_bytes or 0 for target in self._limited), default=0)
        unsplit = self._variant(own)
        total = placement.union_bytes(cost.weights for cost in unsplit.stages)
        fewest = max(math.ceil(total / capacity), 1) if capacity else 1
        refused: set[int] = set()
        for devices in range(fewest, min(unsplit.most_groups * max(sizes), MOST_DEVICES) + 1):
            for size in sizes:
                if devices % size or devices // size > unsplit.most_groups or size in refused:
                    continue
                try:
                    yield placement.place(self._variant(size).costs, devices, size)
                except InputError:
                    if len(sizes) == 1:
                        raise
                    refused.add(size)

    def _smallest(self, sizes: Sequence[int], *, may_estimate: bool = False) -> Layout | None:
        """Only layouts that could fit are compiled, and each size of group only once."""
        too_large: set[int] = set()
        for layout in self._candidates(sizes):
            if layout.tensor_parallel in too_large:
                continue
            if not all(self._fit(layout, target, 0).fits for target in self._limited):
                continue
            try:
                fits = (
                    self._estimated(layout, target)
                    if may_estimate and not target.installed
                    else self._measured(layout, target)
                    for target in self._limited
                )
                if all(fit.fits for fit in fits):
                    return layout
            except OverfullError as error:
                self._overfull = error
                too_large.add(layout.tensor_parallel)
        return None

    def _advice(self, layout: Layout) -> tuple[str, dict[str, object]]:
        """A sentence that offers a layout that fits, and the same for `--json`."""
        found = None
        with suppress(InputError):
            if layout.tensor_parallel > 1:
                found = self._smallest((layout.tensor_parallel,), may_estimate=True)
            found = found or self._smallest(_SPLITS_TRIED, may_estimate=True)
        if found is None and self._model.whole_loops:
            return " ".join(("No layout fits.", *self._model.whole_loops)), {}
        if found is None:
            return f"No layout of these stages fits: raise --stages, {_SMALLER}.", {}
        hosts = max(placement.hosts_for(found.devices, t.devices_per_host) for t in self._limited)
        spanning = f", on {hosts} hosts" if hosts > 1 else ""
        offered = {"devices": found.devices, "tensor_parallel": found.tensor_parallel}
        return f"It would fit with {found.flags}{spanning}.", {"layout_that_fits": offered}

    def _refusal(self, layout: Layout, where: str, target: Target | None = None) -> DoesNotFitError:
        fix, details = self._advice(layout)
        target = target or min(self._limited, key=lambda each: each.memory_bytes or 0)
        variant = self._variant(layout.tensor_parallel)
        load = self._fit(layout, target, variant.figures.get(target.name, 0)).fullest
        capacity = target.memory_bytes or 0
        if self._overfull and load.total_bytes <= capacity:
            return _advised(self._overfull, fix, details)
        return DoesNotFitError(
            f"the model doesn't fit on {where}: a device needs {format_size(load.total_bytes)} "
            f"({format_size(load.weight_bytes)} of it weights), and {target.name} has "
            f"{format_size(capacity)}, which is {format_size(load.total_bytes - capacity)} short",
            fix,
            target=target.name,
            needed_bytes=load.total_bytes,
            available_bytes=capacity,
            shortfall_bytes=load.total_bytes - capacity,
            **details,
        )


def _advised(error: DoesNotFitError, fix: str, details: dict[str, object]) -> DoesNotFitError:
    return DoesNotFitError(first_line(error), fix, **error.details, **details)


def _warnings(fit: Fit, layout: Layout) -> Iterator[str]:
    if not fit.fits:
        yield (
            f"the whole model doesn't fit on {fit.target}: a device would need "
            f"{format_size(fit.fullest.total_bytes)} and has {format_size(fit.memory_bytes or 0)}, "
            "so weights will be streamed stage by stage. --devices auto finds a layout that fits."
        )
    if fit.hosts > 1:
        yield (
            f"{layout.devices} devices of {fit.target} span {fit.hosts} hosts, and the "
            "runtime drives one host."
        )
