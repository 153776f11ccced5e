"""Runs every benchmark, or those named, each in a process of its own."""

import os
import subprocess
import sys

NAMES = (
    "device",
    "transport",
    "batch",
    "coupled",
    "sparse",
    "gradients",
    "scaling",
    "optimum",
    "storm",
    "average",
    "startup",
    "slow_chain",
    "updates",
    "decisions",
    "robust",
    "parametric",
    "paired",
    "continuous",
    "guard",
    "theorems",
    "stable",
    "learner",
    "trials",
    "logs",
    "offpolicy",
    "experiments",
    "readers",
)

if __name__ == "__main__":
    # These pin OpenBLAS to an old kernel, which would slow the NumPy peers.
    slowing = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
    environment = {name: value for name, value in os.environ.items() if name not in slowing}
    describe = "import jax; print('jax', jax.__version__, 'on', jax.devices()[0].device_kind)"
    subprocess.run([sys.executable, "-c", describe], check=True)
    for name in sys.argv[1:] or NAMES:
        command = sys.executable, "-m", f"benchmarks.{name}"
        if status := subprocess.run(command, env=environment).returncode:
            sys.exit(status)
