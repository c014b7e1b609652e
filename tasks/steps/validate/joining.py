"""The verdicts on the parts of a bundle, as one verdict on the whole."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from hloflow.spec.wiring import StagedFunction, parts
from hloflow.storage.bundle.reader import Bundle
from hloflow.tasks.steps.dest.draft import Draft


def joined(bundle: Bundle, drafts: Sequence[Draft]) -> Draft:
    """Each draft has the manifest of one part, with what its validation found."""
    manifest, found = bundle.manifest, [draft.bundle.manifest for draft in drafts]
    checked = {name: each for own in found for name, each in own.functions.items()}
    mains = {name: next(iter(part)) for part in parts(manifest.functions) for name in part}

    def largest(name: str) -> str:
        return manifest.functions[mains[name]].size_of or mains[name]

    def concluded(name: str, function: StagedFunction) -> StagedFunction:
        """All the sizes of a function take the same calls."""
        allowed = {each.name: each.allows for each in checked[largest(name)].dimensions}
        sizes = (other for other in checked if largest(other) == largest(name))
        pads = all(checked[n].lengths == manifest.functions[n].lengths for n in sizes)
        return function.replace(
            dimensions=tuple(d.replace(allows=allowed.get(d.name)) for d in function.dimensions),
            lengths=function.lengths if pads else (),
        )

    reports = [draft.report for draft in drafts if draft.report]
    report = reports[0].replace(
        executables_run=tuple(sorted({path for r in reports for path in r.executables_run})),
        executables_passed_over={
            path: why for r in reports for path, why in r.executables_passed_over.items()
        },
        comparisons=tuple(each for r in reports for each in r.comparisons),
        weights_compared=sum(r.weights_compared for r in reports),
        differing_weights=tuple({name: None for r in reports for name in r.differing_weights}),
    )
    cases = tuple(case for own in found for case in own.validation.cases)
    whole = Draft(bundle).changed(
        functions={name: concluded(name, each) for name, each in manifest.functions.items()},
        files={path: record for own in found for path, record in own.files.items()},
        notes=tuple({note: None for own in found for note in own.notes}),
        validation=found[0].validation.replace(cases=cases),
    )
    costs = {
        f"{task}{f' of part {number}' * bool(number)}": cost
        for number, draft in enumerate(drafts)
        for task, cost in draft.costs.items()
    }
    return replace(whole.judged(report), costs=costs)
