"""What a bundle's validation found, to compare with another's."""

import json
from pathlib import Path


def read(bundle, report):
    return json.loads(Path(bundle, "reports", f"{report}.json").read_text())


def findings(report):
    """In any order. An error's last digit depends on how many threads added it up."""
    rounded = (each | {"error": f"{each['error']:.9g}"} for each in report["comparisons"])
    return sorted(json.dumps(each, sort_keys=True) for each in rounded)
