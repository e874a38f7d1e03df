"""Where the GPU's time goes in one call, by kernel."""

import collections
import gzip
import json
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax


def kernel_times(fn: Callable[[], Any]) -> list[tuple[str, int, float]]:
    """(kernel, launches, seconds), longest first."""
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, create_perfetto_trace=True):
            jax.block_until_ready(fn())
        with gzip.open(next(Path(folder).rglob("perfetto_trace.json.gz"))) as file:
            events = json.load(file)["traceEvents"]
    gpus = {e["pid"] for e in events if e.get("name") == "process_name" and "GPU" in e["args"]["name"]}
    launches = collections.defaultdict(list)
    for event in events:
        if event.get("ph") == "X" and event["pid"] in gpus:
            launches[re.sub(r"[_.\d]+$", "", event["name"])[:60]].append(event["dur"] / 1e6)
    return sorted(((name, len(times), sum(times)) for name, times in launches.items()), key=lambda row: -row[2])
