"""`make demo`: convert a model for every demo target whose compiler is installed."""

import shlex
import sys

from hloflow.cli.main import main
from hloflow.runtime.targets import find_target

words = ["convert", *sys.argv[1:], "--overwrite"]
for name in ("cpu", "tpu:v5e", "cuda:h100"):
    if find_target(name).installed:
        words += ["--target", name]
    else:
        print(f"Skipping {name}: its compiler can't be installed on this platform.")
print(f"$ .venv/bin/hloflow {shlex.join(words)}", flush=True)
sys.exit(main(words))
