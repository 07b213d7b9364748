"""Reads this process's resident memory from Linux."""

import re
from pathlib import Path


def process_memory(field):
    """Returns a field of /proc/self/status in bytes: "VmRSS" is the resident size, and "VmHWM" its peak."""
    kibibytes = re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]
    return int(kibibytes) * 1024


def reset_peak_resident_size():
    Path("/proc/self/clear_refs").write_text("5")
