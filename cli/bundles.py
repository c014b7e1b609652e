"""Commands on a finished bundle. None of them starts Prefect or Dask."""

from __future__ import annotations

import fnmatch
from contextlib import nullcontext
from typing import TYPE_CHECKING, Annotated

import typer

from hloflow.cli import tables
from hloflow.cli.audit import validate_endpoint
from hloflow.cli.display import showing, showing_progress
from hloflow.cli.flags import (
    READING_OPTIONS,
    WEIGHT_OPTIONS,
    AnyPath,
    BundlePath,
    FunctionName,
    command,
    flag,
)
from hloflow.cli.output import Output, columns, count, short_path
from hloflow.spec import dtypes
from hloflow.spec.errors import InputError, IntegrityError
from hloflow.spec.options import Options, flag_of
from hloflow.spec.report import Report
from hloflow.spec.sizes import format_size
from hloflow.spec.timeline import News

if TYPE_CHECKING:
    from hloflow.storage.bundle.reader import Bundle

TargetName = Annotated[
    str | None, flag("T", "The device to run on. By default, the best one present.")
]
NoExecutables = Annotated[
    bool,
    typer.Option(
        "--no-executables",
        help="Compile the portable programs and load no machine code: for an untrusted bundle.",
    ),
]
Key = Annotated[
    str | None,
    typer.Option(
        "--key", metavar="FILE", help="Refuse the bundle unless this public key signed all of it."
    ),
]


def open_bundle(path: str, key: str | None) -> Bundle:
    from hloflow.storage.bundle.reader import Bundle

    if key is None:
        return Bundle.open(path)
    with showing(quiet=True) as hear:
        hear(News("verify", total=Bundle.open(path).file_bytes, unit="bytes", minor=True))
        return Bundle.open_signed(path, key, lambda read: hear(News("verify", read)))


@command(*READING_OPTIONS, "min_lift_bytes")
def inspect(
    path: AnyPath,
    options: Options,
    weights: Annotated[
        str | None, flag("[PATTERN]", "List the weights, or those that match a glob.")
    ] = None,
) -> Output:
    """Describe a bundle or a source."""
    from hloflow.storage.bundle.ledger import pointer_of
    from hloflow.storage.bundle.reader import Bundle, is_bundle
    from hloflow.storage.fs import files

    if is_bundle(url := files.absolute(path)) or pointer_of(url):
        document = tables.describe_bundle(Bundle.open(url).manifest)
        lines = tables.bundle_lines(path, document)
    else:
        from hloflow.tasks.base.job import Job
        from hloflow.tasks.sources.transform.pipeline import read_model
        from hloflow.tasks.steps.plan.planner import make_plan

        options = options.replace(target=["none"], no_validate=True)
        with showing_progress(quiet=True):
            job = Job.prepare(path, options)
            model = read_model(job, weightless=True)
            document = tables.describe_plan(make_plan(model, job), 1)
        lines = tables.model_lines(path, document)
    if weights is not None:
        is_glob = any(character in weights for character in "*?")
        document["weights"] = {
            name: weight
            for name, weight in document["weights"].items()
            if (fnmatch.fnmatchcase(name, weights) if is_glob else weights in name)
        }
        lines = tables.weight_lines(document)
    return Output(document, lines)


@command()
def run(
    bundle: BundlePath,
    out: Annotated[str, flag("FILE", "Where to save the outputs.")],
    inputs: Annotated[str | None, flag("FILE", "Inputs by name: .safetensors or .npz.")] = None,
    texts: Annotated[
        str | None, flag("FILE", "Texts, one a line. In a .jsonl file, a line may be a pair.")
    ] = None,
    function: FunctionName = None,
    target: TargetName = None,
    no_executables: NoExecutables = False,
    key: Key = None,
) -> Output:
    """Run a bundle on inputs or texts from a file."""
    from hloflow.runtime.runner import LoadedBundle
    from hloflow.runtime.texts import read_texts
    from hloflow.storage.formats import tensor_files
    from hloflow.storage.fs import files

    opened = open_bundle(bundle, key).for_serving()
    tensor_files.check_suffix(out)
    given = tensor_files.read_arrays(files.absolute(inputs)) if inputs else {}
    if texts and (inputs or function):
        raise InputError("--texts takes the place of --inputs and --function", "Pass it alone.")
    listed = read_texts(files.absolute(texts)) if texts else None
    # One call needs each weight once, so none is kept.
    with showing(quiet=True) as hear:
        hear(News("run"))
        keeps = None if listed else False
        loaded = LoadedBundle(opened, target=target, executables=not no_executables, resident=keeps)
        outputs = loaded.run_texts(listed) if listed else loaded.run(given, function)
    tensor_files.write_arrays(files.absolute(out), outputs)
    specs = [{"name": n, "dtype": a.dtype.name, "shape": a.shape} for n, a in outputs.items()]
    rows = ((name, dtypes.describe(a.dtype.name, a.shape)) for name, a in outputs.items())
    document = {"out": out, "target": loaded.target, "outputs": specs}
    return Output(document, [f"Ran on {loaded.target} and wrote {out}", *columns(rows)])


@command()
def verify(bundle: BundlePath, key: Key = None) -> Output:
    """Check every file against the manifest's digests or a signature, and that none was added."""
    opened = open_bundle(bundle, key)
    files, size = len(opened.manifest.files) + 1, opened.file_bytes
    if key is None:
        with showing(quiet=True) as hear:
            hear(News("verify", total=size, unit="bytes", minor=True))
            opened.verify(lambda read: hear(News("verify", read)))
    state = "is intact" if key is None else f"is intact, and signed by {key}"
    line = f"{bundle} {state}: {count(files, 'file')}, {format_size(size)}"
    return Output({"status": "passed", "files": files, "bytes": size, "key": key}, [line])


@command(
    *WEIGHT_OPTIONS,
    "inputs",
    "expected",
    "thorough",
    "whole_length",
    "eval_text",
    "max_kl",
    "seed",
    "rtol",
    "atol",
    "trust_remote_code",
)
def validate(
    bundle: BundlePath,
    options: Options,
    against: Annotated[
        str | None, flag("SOURCE", "Take fresh reference values from this source.")
    ] = None,
    endpoint: Annotated[
        str | None, flag("URL", "Check instead that this OpenAI-compatible server has its model.")
    ] = None,
    model: Annotated[str | None, flag("NAME", "With --endpoint: one of several models.")] = None,
    target: TargetName = None,
    no_executables: NoExecutables = False,
    key: Key = None,
) -> Output:
    """Check a bundle's files, and its numbers against its stored values or a source's."""
    if endpoint is not None:
        others = {"against": against, "target": target, "no_executables": no_executables}
        if stray := [*sorted(options.model_fields_set), *filter(others.get, others)]:
            raise InputError(f"{flag_of(stray[0])} doesn't go with --endpoint", "Leave it out.")
        return validate_endpoint(open_bundle(bundle, key), endpoint, model)
    if model:
        raise InputError("--model needs --endpoint URL")
    from hloflow.runtime.check.chain import validate_stored
    from hloflow.runtime.targets import cards

    fresh_only = sorted(options.model_fields_set - {"rtol", "atol"})
    if fresh_only and not against:
        raise InputError(f"{flag_of(fresh_only[0])} needs --against SOURCE, for fresh values")
    try:
        opened = open_bundle(bundle, key)
        if against:
            from hloflow.tasks.operations.audit.against import validate_against

            with showing_progress():
                report = validate_against(opened, against, options, target, not no_executables)
        else:
            with showing(quiet=True) as hear:
                hear(News("validate", doing="checking the files"))
                opened.verify_for_validation()
                on_cpu = {*([target] if target else opened.manifest.targets)} <= {"cpu"}
                waiting = News("validate", doing="waiting for another validation's device")
                with nullcontext() if on_cpu else cards.reserved(lambda: hear(waiting)):
                    hear(News("validate", doing="running the stored inputs"))
                    bounds = options.rtol, options.atol
                    report = validate_stored(opened, *bounds, target, not no_executables)
    except IntegrityError as damage:
        damage.details.setdefault("first_failure", damage.details["damaged"][0])
        raise
    return Output(report.model_dump(mode="json"), _report_lines(short_path(opened.root), report))


def _report_lines(bundle: str, report: Report) -> list[str]:
    rows = [
        ("reference", report.reference),
        ("executables", f"{count(len(report.executables_run), 'stored one')} ran"),
        *(
            ("not checked", f"the stored executables ({reason}); their portable programs ran")
            for reason in sorted(set(report.executables_passed_over.values()))
        ),
        (
            "comparisons",
            f"{len(report.comparisons)}; the worst is {report.worst_share:.0%} of its bound",
        ),
        *(
            (
                a.case,
                f"KL {a.kl:.1e} and top-1 {a.top1:.0%} "
                f"(the source's own: {a.framework_kl:.1e}, {a.framework_top1:.0%})",
            )
            for a in report.agreement
        ),
        *(report.quality.rows() if report.quality else ()),
    ]
    return [f"{bundle} passed validation on {report.target}", *columns(rows)]
