"""How much more often could patients survive, in a model estimated from intensive-care records?

It needs `pip install icu-sepsis` (Choudhary, Gupta and Thomas, 2024). A stay pays 1 if it ends in
survival, and is not discounted. This is a benchmark, and no medical advice.
"""

from importlib.metadata import distribution

import jax
import numpy as np

import confbound as cb

jax.config.update("jax_enable_x64", True)
model = np.load(distribution("icu-sepsis").locate_file("icu_sepsis/envs/assets/dynamics.npz"))

# The last three states end a stay. The clinicians' policy is all zeros there, which is allowed.
mdp = cb.ConfMDP(model["r_mat"], 1, model["d_0"], terminal=np.arange(716) >= 713)
clinicians = cb.evaluate(mdp, cb.Pair(model["expert_policy"], model["tx_mat"]))
print(f"Survival today: {clinicians.expected_return:.7f}, in {clinicians.expected_steps:.1f} steps")

result = cb.improve(mdp, *cb.families.tabular(mdp, clinicians.pair, change="policy"))
certificate = cb.certify(clinicians, result.pair)
print(f"Survival after {len(result.certified)} updates: {result.returns[-1]:.7f}")
print(f"In this model the gain lies in [{certificate.lower}, {certificate.upper}]")
print(f"No policy gains more than a further {result.policy_gap:.0e}")
