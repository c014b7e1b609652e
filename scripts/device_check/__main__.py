"""Check hloflow on this machine's GPU or TPU, from a checkout, with no install and no network.

    python scripts/device_check [--wheels FOLDER] [--target T] [--out FILE]

Each step has a process of its own, so that a crash or a hang costs only that step's result, and so
that no compiler ever sees the device. docs/gpu-check.md describes the result.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

ROOT = Path(__file__).resolve().parents[2]
SECONDS = 450

_HIDDEN = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}
_CORES_A_CONVERSION = 2

Result = dict[str, Any]


def refuse(cause: str, fix: str = "") -> NoReturn:
    print(f"error: {cause}" + (f"\n  {fix}" if fix else ""), file=sys.stderr)
    raise SystemExit(2)


def lay_out(site: Path, wheels: Path | None) -> None:
    """A folder from which Python imports the checkout and the wheels."""
    site.mkdir()
    (site / "hloflow").symlink_to(ROOT)  # Each folder of the checkout is `hloflow.<folder>`.
    for name in ("scripts", "tests"):  # As real packages, which no installed one can hide.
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


@dataclass(frozen=True)
class Steps:
    """Runs the functions of `steps.py`."""

    folder: Path
    deadline: float

    def run(self, step: str, *words: str, hidden: bool = False, cache: str = "cache") -> Result:
        paths = filter(None, [str(self.folder / "site"), os.environ.get("PYTHONPATH")])
        environment = {
            **os.environ,
            **_OFFLINE,
            **(_HIDDEN if hidden else {}),
            "PYTHONPATH": os.pathsep.join(paths),
            "HLOFLOW_CACHE_DIR": str(self.folder / cache),
            "JAX_ENABLE_COMPILATION_CACHE": "false",
        }
        with tempfile.NamedTemporaryFile(dir=self.folder, suffix=".json") as answer:
            module = "scripts.device_check.steps"
            try:
                done = subprocess.run(
                    [sys.executable, "-P", "-m", module, answer.name, step, *words],
                    cwd=self.folder,
                    env=environment,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    timeout=max(self.deadline - time.monotonic(), 0),
                    check=False,
                )
            except subprocess.TimeoutExpired:
                return {"error": f"the time ran out during the step {step}"}
            ended = {"error": f"the step {step} ended with status {done.returncode}"}
            result: Result = json.loads(answer.read() or "{}") or ended
        if "error" in result:
            result["log"] = done.stdout.decode(errors="replace")[-4000:]
        return result


def check(steps: Steps, target: str, kinds: list[str], result: Result) -> None:
    """All bundles are made first, so that nothing else runs while one is timed."""
    cores = os.cpu_count() or 1
    count = max(min(cores // _CORES_A_CONVERSION, len(kinds)), 1)
    shares = [kinds[first::count] for first in range(count)]
    with ThreadPoolExecutor(count) as pool:
        answers = pool.map(lambda share: steps.run("make", target, *share, hidden=True), shares)
        for share, answer in zip(shares, answers, strict=True):
            result["bundles"] |= {kind: answer.get(kind, answer).copy() for kind in share}
    for kind in kinds:
        found = result["bundles"][kind]
        for step in ("validate", "compile"):
            if "error" not in found:
                found |= steps.run(step, target, kind, cache=f"cache-{kind}-{step}")
        found["status"] = "failed" if "error" in found else "passed"
        lines = found.get("error", "").strip().splitlines() or [""]
        said = lines[-1 if "Traceback" in lines[0] else 0]
        print(f"{kind:16} {found['status']}  {said}".rstrip(), flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(prog="device_check", description=__doc__.partition("\n")[0])
    parser.add_argument("--wheels", type=Path, help="a folder of wheels for what isn't installed")
    parser.add_argument("--target", default="", help="by default, that of this machine's device")
    parser.add_argument("--out", type=Path, default=Path("device-check.json"))
    parser.add_argument("--kind", action="append", help="check only this kind; repeatable")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="the time for all of it")
    options, started = parser.parse_args(), time.monotonic()
    if options.out.is_dir() or not os.access(options.out.resolve().parent, os.W_OK):
        refuse(f"{options.out} can't be written", "Pass --out a file in a folder that exists.")
    with tempfile.TemporaryDirectory(prefix="hloflow-") as folder:
        lay_out(Path(folder, "site"), options.wheels)
        steps = Steps(Path(folder), started + options.seconds)
        result = steps.run("describe", options.target, os.getcwd(), *options.kind or ())
        if "error" in result:
            refuse(result["error"], "" if result.get("explained") else result.get("log", ""))
        spelling, kinds = result.pop("spelling"), result.pop("kinds")
        print(f"Checking {result['target']} on {result['device']['kind']}", flush=True)
        result["bundles"] = {}
        check(steps, spelling, kinds, result)
    passed = all(found["status"] == "passed" for found in result["bundles"].values())
    seconds = round(time.monotonic() - started, 1)
    outcome = {"status": "passed" if passed else "failed", "seconds": seconds, **result}
    options.out.write_text(json.dumps(outcome, indent=1) + "\n")
    print(f"{'Passed' if passed else 'Failed'} in {seconds} s. See {options.out}")
    return 0 if passed else 3


if __name__ == "__main__":
    sys.exit(main())
