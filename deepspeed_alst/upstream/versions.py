"""The newest versions that the contract tests have passed on."""

import sys
import warnings

from packaging.version import Version

TESTED = {"torch": "2.16", "deepspeed": "0.20", "transformers": "5.27", "accelerate": "1.16", "trl": "1.20"}


def warn_of_newer_versions() -> None:
    """For the libraries that are in use. A patch release does not count."""
    versions = {name: getattr(sys.modules.get(name), "__version__", None) for name in TESTED}
    newer = [
        f"{name} {version} (tested to {TESTED[name]})"
        for name, version in versions.items()
        if version and Version(version).release[:2] > Version(TESTED[name]).release
    ]
    if newer:
        warnings.warn(
            f"deepspeed_alst relies on private names of {', '.join(newer)}. "
            "Run `deepspeed-alst verify MODEL`, or install the versions in its constraints.txt.",
            stacklevel=3,
        )
