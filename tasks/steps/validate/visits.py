"""One visit of a proof, on a worker: the parts that aren't finished yet are done in its child."""

import time
from collections.abc import Callable

from hloflow.storage.fs import files
from hloflow.tasks.base.process import child
from hloflow.tasks.steps.plan.wavefront import Part
from hloflow.tasks.steps.validate import answers
from hloflow.tasks.steps.validate.bench import Bench, bench_for
from hloflow.tasks.steps.validate.errand import Errand, Finished, Visited

_RECEIPT = "receipt.json"


def visit(errand: Errand) -> Visited:
    """Do some parts of a proof for one span of the model."""
    kept = {part: found for part in errand.visit.parts if (found := _receipt(errand, part))}
    if len(kept) == len(errand.visit.parts):
        return Visited(kept)
    on_source = errand.visit.on_source
    doing = f"running {errand.source} for reference values" if on_source else "validating"
    elsewhere = errand.target != "cpu" and not on_source
    return child.call(_perform, errand, kept, doing=doing, accelerators=elsewhere)


def _receipt(errand: Errand, part: Part) -> Finished | None:
    url = errand.url(part, _RECEIPT)
    finished = Finished.if_whole(files.fetch(url)) if url else None
    usable = finished and all(parcel.is_there for parcel in finished.parcels.values())
    return finished.replace(resumed=True) if finished and usable else None


def _perform(errand: Errand, kept: dict[Part, Finished]) -> Visited:
    finished, judged, start = dict(kept), None, time.process_time()
    with bench_for(errand) as bench:
        for part in (part for part in errand.visit.parts if part not in kept):
            bench.given |= finished
            if part.kind == "verdict":
                from hloflow.tasks.steps.validate.conclusion import conclude

                judged, found = conclude(bench), Finished()
            else:
                found = _doer(part)(bench, part)
            finished[part] = found.replace(cpu_seconds=time.process_time() - start)
            if not judged and (url := errand.url(part, _RECEIPT)):
                files.write_bytes(url, finished[part].model_dump_json().encode())
            start = time.process_time()
    return Visited(finished, judged)


def _doer(part: Part) -> Callable[[Bench, Part], Finished]:
    """Only the bundle's side imports XLA."""
    if part.kind in ("truth", "native"):
        return answers.run_leg
    if part.kind in ("weights", "doubts"):
        return answers.weigh if part.kind == "weights" else answers.settle_doubts
    from hloflow.tasks.steps.validate import check

    doers = {"fetch": check.fetch, "alone": check.check_alone, "chain": check.check_end_to_end}
    return doers[part.kind]
