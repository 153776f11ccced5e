"""One episode of a Gymnasium environment, as a function from a seed to its return."""

from collections.abc import Callable
from typing import Any

import numpy as np


def episode(
    env: Any, policy: Callable[[Any], Any], *, discount: float = 1.0
) -> Callable[[int], float]:
    """Makes a function that plays one episode from a seed, for `trials.run` or `trials.best`.

    The seed goes to `env.reset`, and also settles what `env.action_space.sample()` draws. The
    episode lasts until it is terminated or truncated, so the environment must do one of the two.

    Args:
        env: A Gymnasium environment. Both sides may share one, or differ in its physics.
        policy: Any function `observation -> action`. If it has a method `reset`, as a recurrent
            policy should, that is called before each episode. For a method such as `agent.act`,
            `agent.reset` is. It must not learn from the trials.
        discount: The weight of each reward, relative to the one before.

    Returns:
        A function `seed -> return`.

    Examples:
        >>> import gymnasium
        >>> import confbound as cb
        >>> trial = cb.trials.episode(gymnasium.make("CartPole-v1"), lambda seen: int(seen[2] > 0))
        >>> trial(0) == trial(0) > 20
        True
    """
    _check_environment(env)
    if not callable(policy):
        raise ValueError(
            f"policy must be a function from an observation to an action, not "
            f"{type(policy).__name__}. For Stable-Baselines3, give lambda x: model.predict(x)[0]."
        )
    if not 0 <= discount <= 1:
        raise ValueError(f"discount must be from 0 to 1, not {discount}.")
    reset_policy = getattr(getattr(policy, "__self__", policy), "reset", lambda: None)

    def play(seed: int) -> float:
        # With the same seed, the actions would be drawn from the environment's own random numbers.
        env.action_space.seed(int(np.random.SeedSequence(seed).generate_state(1)[0]))
        reset_policy()
        observation, _ = env.reset(seed=int(seed))
        total, weight = 0.0, 1.0
        while True:
            observation, reward, terminated, truncated, _ = env.step(_plain(policy(observation)))
            total += weight * float(reward)
            weight *= discount
            if terminated or truncated:
                return total

    return play


def _check_environment(env: Any) -> None:
    """Raises unless `env` is a single environment that learns nothing from its episodes."""
    if hasattr(env, "num_envs") or not all(hasattr(env, x) for x in ("step", "action_space")):
        raise ValueError(
            f"env must be one Gymnasium environment, as from gymnasium.make, not {env!r:.60}."
        )
    while env is not None:
        if getattr(env, "update_running_mean", False):
            raise ValueError(
                f"{type(env).__name__} goes on learning from every episode, so the trials would "
                "not be independent. Set its update_running_mean to False."
            )
        env = getattr(env, "env", None)


def _plain(action: Any) -> Any:
    """Converts a tensor of PyTorch or JAX to NumPy, which is what environments expect."""
    if hasattr(action, "detach"):
        action = action.detach().cpu()
    return np.asarray(action)[()] if hasattr(action, "__array__") else action
