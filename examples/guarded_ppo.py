"""A short PPO loop on CartPole, whose every update has to be certified before it is kept.

It needs `confbound[gymnax]`. The learner is plain Python, and keeps its own critic and optimiser.
"""

import equinox as eqx
import gymnax
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PyTree

import confbound as cb

DISCOUNT, EPISODES, STEPS = 0.99, 64, 200
VALUE_SCALE = 50  # The critic predicts returns in this unit, so that its outputs are near 1.
env, env_params = gymnax.make("CartPole-v1")
adam = optax.adam(0.01)


def act(actor: eqx.nn.MLP, observation: Array, key: Array) -> Array:
    return jax.random.categorical(key, actor(observation))


def episode(actor: eqx.nn.MLP, key: Array) -> tuple[Array, ...]:
    """Plays one episode for a fixed number of steps.

    It returns the observations, the actions, the discounted return from each step on, and a mask
    of the steps that came before the episode's end.
    """

    def step(carry: PyTree, key: Array) -> PyTree:
        observation, state, alive = carry
        act_key, step_key = jax.random.split(key)
        action = act(actor, observation, act_key)
        following, state, reward, ended, cut, _ = env.step(step_key, state, action, env_params)
        record = observation, action, alive * reward, alive
        return (following, state, alive & ~ended & ~cut), record

    keys = jax.random.split(key, STEPS + 1)
    start = *env.reset(keys[0], env_params), jnp.array(True)
    observations, actions, rewards, alive = jax.lax.scan(step, start, keys[1:])[1]
    weights = DISCOUNT ** jnp.arange(STEPS)
    returns = jax.lax.cumsum(weights * rewards, reverse=True) / weights
    return observations, actions, returns, alive


@eqx.filter_jit
def ppo_step(networks: PyTree, state: optax.OptState, key: Array) -> tuple[PyTree, optax.OptState]:
    """Collects a batch of episodes, and takes four gradient steps on PPO's clipped loss."""
    batch = jax.vmap(episode, (None, 0))(networks[0], jax.random.split(key, EPISODES))
    observations, actions, returns, alive = jax.tree.map(jnp.concatenate, batch)

    def outputs(networks: PyTree) -> tuple[Array, Array]:
        logits, values = (jax.vmap(network)(observations) for network in networks)
        return jax.nn.log_softmax(logits)[jnp.arange(len(actions)), actions], VALUE_SCALE * values

    old_log_probs, old_values = outputs(networks)
    advantages = returns - old_values
    advantages = (advantages - advantages.mean(where=alive)) / advantages.std(where=alive)

    def loss(networks: PyTree) -> Array:
        log_probs, values = outputs(networks)
        ratios = jnp.exp(log_probs - old_log_probs)
        gains = jnp.minimum(ratios * advantages, ratios.clip(0.8, 1.2) * advantages)
        return (((values - returns) / VALUE_SCALE) ** 2 - gains).mean(where=alive)

    for _ in range(4):
        update, state = adam.update(eqx.filter_grad(loss)(networks), state)
        networks = eqx.apply_updates(networks, update)
    return networks, state


class Learner:
    """The `propose` function of `improve`, which trains on from the last certified actor."""

    def __init__(self, actor: eqx.nn.MLP) -> None:
        self.critic = eqx.nn.MLP(4, "scalar", 16, 1, key=jax.random.key(1))
        self.state = adam.init(eqx.filter((actor, self.critic), eqx.is_array))

    def __call__(self, params: dict, key: Array) -> dict:
        networks = params["policy"], self.critic
        for step_key in jax.random.split(key, 3):
            networks, self.state = ppo_step(networks, self.state, step_key)
        actor, self.critic = networks
        return params | {"policy": actor}


actor = eqx.nn.MLP(4, 2, 16, 1, jnp.tanh, key=jax.random.key(0))
system = cb.continuous.from_gymnax(env, act, DISCOUNT, return_range=(0, 100))
params = {"policy": actor, "config": env_params}
result = cb.continuous.improve(
    system, params, jax.random.key(2), propose=Learner(actor), samples=1024, max_updates=4
)
for after, certified in zip(result.returns[1:], result.certified, strict=True):
    print(f"gains at least {certified:.2f}: return {after:.2f}")
print(f"{result.reason}; the basis is {result.basis}")
