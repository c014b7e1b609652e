"""Check hloflow on this machine's GPU or TPU, from a checkout, with no install and no network.

    python scripts/device_check [--wheels FOLDER] [--target T] [--out FILE]

Each step has a process of its own, so that a crash or a hang costs only that step's result, and so
that no compiler ever sees the device. docs/gpu-check.md describes the result.
"""

from __future__ import annotations

import argparse
import os
import signal
import sys
import tempfile
import time
import zipfile
from pathlib import Path
from typing import NoReturn

from goals import goals
from processes import Processes, Result, write_json
from schedule import check

ROOT = Path(__file__).resolve().parents[2]
SECONDS = 570
UNFINISHED = "unfinished"


def refuse(cause: str, fix: str = "") -> NoReturn:
    print(f"error: {cause}" + (f"\n  {fix}" if fix else ""), file=sys.stderr)
    raise SystemExit(2)


def lay_out(site: Path, wheels: Path | None) -> None:
    """A folder from which Python imports the checkout and the wheels."""
    site.mkdir()
    (site / "hloflow").symlink_to(ROOT)  # Each folder of the checkout is `hloflow.<folder>`.
    for name in (
        "benchmarks",
        "scripts",
        "tests",
    ):  # As real packages, which no installed one can hide.
        (site / name).mkdir()
        (site / name / "__init__.py").write_text(f"__path__ = [{str(ROOT / name)!r}]\n")
    if wheels is None:
        return
    from packaging import tags, utils  # transformers needs it too.

    found, usable = sorted(wheels.glob("*.whl")), set(tags.sys_tags())
    if not found:
        refuse(f"{wheels} holds no wheels", "Gather them with `make device-wheels`.")
    for wheel in found:
        try:
            if usable.isdisjoint(utils.parse_wheel_filename(wheel.name)[3]):
                python = "{}.{}".format(*sys.version_info)
                fix = f"Gather the wheels with `make device-wheels DEVICE_PYTHON={python}`."
                refuse(f"{wheel.name} is for another Python or another machine", fix)
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(site)
        except (utils.InvalidWheelFilename, zipfile.BadZipFile):
            refuse(f"{wheel} isn't a wheel", "Gather them again with `make device-wheels`.")


def run(processes: Processes, options: argparse.Namespace, started: float) -> Result:
    """The result is written whenever it grows, so a run that is cut off leaves its findings."""
    result = processes.start("describe", options.target, os.getcwd(), *options.kind or ()).result()
    if "error" in result:
        refuse(result["error"], "" if result.get("explained") else result.get("log", ""))
    spelling, kinds = result.pop("spelling"), result.pop("kinds")
    print(f"Checking {result['target']} on {result['device']['kind']}", flush=True)
    bundles = {name: {"status": UNFINISHED} for name in kinds}
    result = {"status": UNFINISHED, "seconds": 0, **result, "goals": {}, "bundles": bundles}

    def report(name: str, found: Result, done: bool) -> None:
        bundles[name] |= found
        if done:
            bundles[name]["status"] = "failed" if "error" in found else "passed"
        statuses = {each["status"] for each in bundles.values()}
        result["status"] = next(s for s in ("failed", UNFINISHED, "passed") if s in statuses)
        result.update(seconds=round(time.monotonic() - started, 1), goals=goals(bundles))
        write_json(options.out, result)
        if done:
            lines = found.get("error", "").strip().splitlines() or [""]
            said = lines[-1 if "Traceback" in lines[0] else 0]
            print(f"{name:21} {bundles[name]['status']}  {said}".rstrip(), flush=True)

    write_json(options.out, result)
    check(processes, spelling, kinds, report)
    return result


def main() -> int:
    parser = argparse.ArgumentParser(prog="device_check", description=__doc__.partition("\n")[0])
    parser.add_argument("--wheels", type=Path, help="a folder of wheels for what isn't installed")
    parser.add_argument("--target", default="", help="by default, that of this machine's device")
    parser.add_argument("--out", type=Path, default=Path("device-check.json"))
    parser.add_argument("--kind", action="append", help="check only this kind; repeatable")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="the time for all of it")
    options, started = parser.parse_args(), time.monotonic()
    options.out = options.out.resolve() if options.out.is_symlink() else options.out
    is_special = options.out.exists() and not options.out.is_file()
    if is_special or not os.access(options.out.resolve().parent, os.W_OK):
        refuse(f"{options.out} can't be written", "Pass --out a file in a folder that exists.")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with tempfile.TemporaryDirectory(prefix="hloflow-", ignore_cleanup_errors=True) as folder:
        lay_out(Path(folder, "site"), options.wheels)
        processes = Processes(Path(folder), started + options.seconds)
        try:
            result = run(processes, options, started)
        finally:
            processes.end_all()
    for name, goal in result["goals"].items():
        print(f"{name:28} {goal['ratio']:6.2f}  {'met' if goal['met'] else 'missed'}")
    print(f"{result['status'].capitalize()} in {result['seconds']} s. See {options.out}")
    return 0 if result["status"] == "passed" else 3


if __name__ == "__main__":
    sys.exit(main())
