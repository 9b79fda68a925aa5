"""Time a new process from its import of tvmops to its first result, and then its first call of a second operator."""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

TURNS = 3
PROGRAM = """
import sys, time
sys.modules.update(dict.fromkeys(sys.argv[1:]))
import numpy as np
x, start = np.float32([[10, 10], [-3, 1]]), time.perf_counter()
import tvmops
tvmops.sigmoid_focal_loss_and_grad(x, [0, 2], reduction="mean")
first = time.perf_counter()
tvmops.p_norm(x)
print(first - start, time.perf_counter() - first)
"""


def seconds(cache, *hidden, **settings):
    """Those of the two calls, in a process that cannot import the `hidden` libraries."""
    environment = {**os.environ, "TVMOPS_CACHE_DIR": str(cache), **settings}
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM, *hidden], env=environment)
    return [*map(float, printed.split())]


def turn(folder, bundle):
    return {
        "an empty cache": seconds(folder / "plain", "torch"),
        "an empty cache, with PyTorch installed": seconds(folder / "with-torch"),
        "a filled cache": seconds(folder / "with-torch"),
        "a bundle, and no TVM": seconds(folder / "unused", "tvm", TVMOPS_BUNDLE=str(bundle)),
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        bundle = Path(scratch, "bundle")
        build = ["compile", "sigmoid_focal_loss", "p_norm", "--dtype", "float32", "-o", bundle]
        subprocess.run([sys.executable, "-m", "tvmops", *build], check=True, stdout=sys.stderr)
        turns = [turn(Path(scratch, str(number)), bundle) for number in range(TURNS)]
    for name in turns[0]:
        first, second = map(statistics.median, zip(*(one[name] for one in turns), strict=True))
        print(f"{name}: {first:.2f} s to the first result, and {second:.2f} s for a second operator")
