"""Which compilers are installed, found without loading one."""

from __future__ import annotations

import functools
import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from importlib import metadata


@functools.cache
def installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


@dataclass(frozen=True)
class Cuda:
    """A major release of CUDA, as JAX packages it."""

    major: int
    version: str
    """The oldest release of it that knows every GPU that we describe."""
    assembler: str
    """The package that has `ptxas`. This release's toolkit on the system does as well."""
    extra: str
    """Ours, which installs the compiler and nothing that runs a program."""

    @property
    def compiler(self) -> str:
        return f"jax-cuda{self.major}-pjrt"

    @property
    def plugin(self) -> str:
        """What JAX needs, beside the compiler, to use a device."""
        return f"jax-cuda{self.major}-plugin"

    @property
    def can_compile(self) -> bool:
        if not installed_version(self.compiler):
            return False
        if installed_version(self.assembler):
            return True
        # Another release's assembler makes code that this one's drivers may not load.
        return (_system_assembler() or "").startswith(f"{self.major}.")

    def versions(self) -> dict[str, str | None]:
        found = {name: installed_version(name) for name in (self.compiler, self.assembler)}
        return found if found[self.assembler] else found | {"ptxas": _system_assembler()}


CUDA_12 = Cuda(12, "12.8.0", "nvidia-cuda-nvcc-cu12", "cuda")
CUDA_13 = Cuda(13, "13.0.0", "nvidia-cuda-nvcc", "cuda13")


def cuda() -> Cuda:
    """The release that the installed JAX has. With none, the one that our `cuda` extra brings."""
    return CUDA_13 if installed_version(CUDA_13.compiler) else CUDA_12


@functools.cache
def _system_assembler() -> str | None:
    """The version of a toolkit's `ptxas`, in the places where XLA looks for one."""
    roots = (os.environ.get("CUDA_ROOT"), os.environ.get("CUDA_HOME"), "/usr/local/cuda")
    folders = [*(f"{root}/bin" for root in roots if root), *os.get_exec_path()]
    program = shutil.which("ptxas", path=os.pathsep.join(folders))
    if program is None:
        return None
    said = subprocess.run([program, "--version"], capture_output=True, text=True, check=False)
    version = re.search(r"\bV(\d+(?:\.\d+)+)", said.stdout)
    return version[1] if version else None


def versions() -> dict[str, str]:
    """Ours, and those of the compilers and frameworks that are installed."""
    packages = (
        *("hloflow", "hloflow-runtime", "jax", "jaxlib", "libtpu"),
        *("jax-cuda12-pjrt", "nvidia-cuda-nvcc-cu12", "jax-cuda13-pjrt", "nvidia-cuda-nvcc"),
        *("torch", "transformers"),
    )
    return {name: found for name in packages if (found := installed_version(name))}
