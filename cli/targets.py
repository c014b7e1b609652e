"""`targets`."""

from __future__ import annotations

from hloflow.cli.flags import command
from hloflow.cli.output import Output, columns
from hloflow.spec.sizes import format_size


@command()
def targets() -> Output:
    """List the targets, their memory, and whether each one's compiler is installed."""
    from hloflow.runtime.targets.target import TARGETS

    listed = []
    rows = [("target", "memory", "usable", "devices a host", "compiler")]
    for target in TARGETS.values():
        usable = target.memory_bytes
        memory = target.gpu.memory_bytes if target.gpu else usable
        listed.append(
            {
                "name": target.name,
                "platform": target.platform,
                "memory_bytes": memory,
                "usable_bytes": usable,
                "devices_per_host": target.devices_per_host,
                "installed": target.installed,
            }
        )
        rows.append(
            (
                target.name,
                format_size(memory) if memory else "the host's",
                format_size(usable) if usable else "-",
                str(target.devices_per_host or "virtual"),
                "installed" if target.installed else f'pip install "hloflow[{target.extra}]"',
            )
        )
    other = "Add another GPU with --target cuda:FILE.txtpb, XLA's description of it."
    return Output({"targets": listed}, [*columns(rows, indent=""), "", other])
