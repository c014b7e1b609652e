"""`make demo`: convert a model for every demo target whose compiler is installed, then ask it."""

import shlex
import sys

from hloflow.cli.main import main
from hloflow.runtime.targets.target import find_target

PROMPT = "In one sentence, what does a compiler do?"


def hloflow(*words):
    print(f"$ .venv/bin/hloflow {shlex.join(words)}", flush=True)
    if code := main(words):
        sys.exit(code)


source, dest, *options = sys.argv[1:]
for name in ("cpu", "tpu:v5e", "cuda:h100"):
    if find_target(name).installed:
        options += ["--target", name]
    else:
        print(f"Skipping {name}: its compiler isn't installed.")
hloflow("convert", source, dest, "--overwrite", *options)
print()
hloflow("generate", dest, "--chat", "--prompt", PROMPT, "--max-new-tokens", "64")
