import os

import jax
import matplotlib

jax.config.update("jax_enable_x64", True)
matplotlib.use("Agg")
# Test workers and the commands that they start share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
