"""Tune a heater and its room's insulation, by updates that are all safe with 95% confidence."""

import jax

import confbound as cb

if __name__ == "__main__":
    room = cb.problems.continuous_thermostat()
    result = cb.continuous.improve(room.system, room.params, jax.random.key(0), max_updates=5)
    print(f"start: return {result.returns[0]:.3f}")
    for after, certified in zip(result.returns[1:], result.certified, strict=True):
        print(f"gains at least {certified:.3f}: return {after:.3f}")
    print(f"{result.reason}; the basis is {result.basis}")
