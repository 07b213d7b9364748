"""Records the newest version of each library that the contract tests have passed on."""

import sys
import warnings

from packaging.version import Version

TESTED = {"torch": "2.16", "deepspeed": "0.20", "transformers": "5.27", "accelerate": "1.16", "trl": "1.20"}


def warn_of_newer_versions() -> None:
    """Warns if an imported library is newer than its tested version. A newer patch release does not count."""
    untested = []
    for name, tested in TESTED.items():
        version = getattr(sys.modules.get(name), "__version__", None)
        if version and Version(version).release[:2] > Version(tested).release:
            untested.append(f"{name} {version} (tested to {tested})")
    if untested:
        warnings.warn(
            f"deepspeed_alst relies on private names of {', '.join(untested)}. "
            "Run `deepspeed-alst verify MODEL`, or install the versions in its constraints.txt.",
            stacklevel=3,
        )
