"""Define an operator, then verify, tune, benchmark and ship it.

python examples/own_operator.py [FOLDER]

Tuning needs ``pip install ".[tune]"`` in a clone. The log and the bundle go to FOLDER, by default build/huber.
"""

import os
import subprocess
import sys
from pathlib import Path

import tvmops
from tvmops import lang


@tvmops.elementwise(loss=True)
def huber(x, y, *, delta=1.0):
    """Quadratic up to `delta`, and linear beyond it."""
    d = abs(x - y)
    return lang.where(d < delta, 0.5 * d * d, delta * (d - 0.5 * delta))


#: What a machine without a compiler would run.
DEPLOYED = """
import sys
import numpy as np
from own_operator import huber
loss, (dx, _) = huber.and_grad(np.float32([0.5, 3]), 0.0, reduction="sum")
print(f"From the bundle: loss {loss}, gradient {dx}, TVM imported: {'tvm' in sys.modules}")
"""


def main(folder, trials=20):
    folder.mkdir(parents=True, exist_ok=True)
    log, bundle = folder / "tuning.jsonl", folder / "bundle"

    def run(*arguments, **settings):
        subprocess.run([sys.executable, *map(str, arguments)], env={**os.environ, **settings}, check=True)

    def command(name, *options, **settings):
        print(f"\n$ tvmops {name} --import {Path(__file__).name} huber", *options, flush=True)
        run("-m", "tvmops", name, "--import", __file__, "huber", "--dtype", "float32", *options, **settings)

    command("verify")
    command("tune", "--trials", trials, "--log", log)
    command("bench", "--quick", "--no-torch", TVMOPS_TUNING_LOGS=str(log))
    command("compile", "--arch", "native", "-o", bundle, TVMOPS_TUNING_LOGS=str(log))
    path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    run(
        "-c",
        DEPLOYED,
        PYTHONPATH=path,
        TVMOPS_BUNDLE=str(bundle),
        TVMOPS_JIT="0",
        TVMOPS_CACHE_DIR=str(folder / "no cache"),
    )


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else "build/huber").absolute())
