"""PPO on gymnax under a guard, for several seeds in one compiled program.

It needs `confbound[gymnax]`. The learner trains as usual and never waits for the guard. After each
stage the guard judges its latest actor, and only one that is certified is deployed.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import gymnax
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PyTree

import confbound as cb

DISCOUNT, GAE_LAMBDA, CLIP = 0.99, 0.95, 0.2
ROLLOUT, EPOCHS, MINIBATCHES = 128, 4, 4


class Network(nn.Module):
    outputs: int
    gain: float

    @nn.compact
    def __call__(self, x: Array) -> Array:
        # PPO's usual orthogonal initialiser is avoided: under `vmap` it can deadlock jaxlib on
        # a machine with two cores.
        last = nn.initializers.normal(self.gain / 8)
        for _ in range(2):
            x = nn.tanh(nn.Dense(64, kernel_init=nn.initializers.he_normal())(x))
        return nn.Dense(self.outputs, kernel_init=last)(x)


class Learning(NamedTuple):
    """Everything that PPO carries from one update to the next."""

    weights: dict[str, PyTree]
    optimizer_state: optax.OptState
    observations: Array
    env_states: PyTree


class PPO:
    """This is ordinary PPO, which knows nothing of confbound."""

    def __init__(self, name: str, *, steps: int, stages: int, envs: int, rate: float) -> None:
        self.env, self.config = gymnax.make(name)
        self.actor = Network(self.env.num_actions, 0.01)
        self.critic = Network(1, 1.0)
        self.envs = envs
        self.stages = stages
        self.updates_per_stage = steps // (stages * envs * ROLLOUT)
        descents = stages * self.updates_per_stage * EPOCHS * MINIBATCHES
        adam = optax.adam(optax.linear_schedule(rate, 0, descents), eps=1e-5)
        self.optimizer = optax.chain(optax.clip_by_global_norm(0.5), adam)

    def act(self, actor_weights: PyTree, observation: Array, key: Array) -> Array:
        return jax.random.categorical(key, self.actor.apply(actor_weights, observation))

    def init(self, key: Array) -> Learning:
        actor_key, critic_key, env_key = jax.random.split(key, 3)
        keys = jax.random.split(env_key, self.envs)
        observations, states = jax.vmap(self.env.reset, (0, None))(keys, self.config)
        weights = {
            "actor": self.actor.init(actor_key, observations),
            "critic": self.critic.init(critic_key, observations),
        }
        return Learning(weights, self.optimizer.init(weights), observations, states)

    def stage(self, learning: Learning, key: Array) -> Learning:
        """Trains for as long as there is between two attempts of the guard."""
        keys = jax.random.split(key, self.updates_per_stage)
        learning, _ = jax.lax.scan(self._update, learning, keys)
        return learning

    def _update(self, learning: Learning, key: Array) -> tuple[Learning, None]:
        play_key, shuffle_key = jax.random.split(key)
        learning, batch = self._play(learning, play_key)
        count = self.envs * ROLLOUT
        orders = jax.vmap(jax.random.permutation, (0, None))(
            jax.random.split(shuffle_key, EPOCHS), count
        )

        def descend(state: tuple, rows: Array) -> tuple[tuple, None]:
            weights, optimizer_state = state
            gradient = jax.grad(self._loss)(weights, *(column[rows] for column in batch))
            change, optimizer_state = self.optimizer.update(gradient, optimizer_state)
            return (optax.apply_updates(weights, change), optimizer_state), None

        minibatches = orders.reshape(EPOCHS * MINIBATCHES, -1)
        trained, _ = jax.lax.scan(descend, learning[:2], minibatches)
        return Learning(*trained, *learning[2:]), None

    def _play(self, learning: Learning, key: Array) -> tuple[Learning, list[Array]]:
        """Collects a rollout from each environment, with generalised advantage estimates."""
        weights = learning.weights

        def step(now: tuple, key: Array) -> tuple[tuple, tuple]:
            observations, states = now
            act_key, env_key = jax.random.split(key)
            actions = self.act(weights["actor"], observations, act_key)
            keys = jax.random.split(env_key, self.envs)
            advance = jax.vmap(self.env.step, (0, 0, 0, None))
            *following, rewards, ended, cut, info = advance(keys, states, actions, self.config)
            last = info["final_observation"]
            return tuple(following), (observations, actions, rewards, last, ended, ended | cut)

        now, steps = jax.lax.scan(step, learning[2:], jax.random.split(key, ROLLOUT))
        observations, actions, rewards, following, ended, done = steps
        values = self.critic.apply(weights["critic"], observations)[..., 0]
        next_values = self.critic.apply(weights["critic"], following)[..., 0] * ~ended
        errors = rewards + DISCOUNT * next_values - values

        def look_back(later: Array, step: tuple) -> tuple[Array, Array]:
            error, done = step
            advantage = error + DISCOUNT * GAE_LAMBDA * ~done * later
            return advantage, advantage

        _, advantages = jax.lax.scan(look_back, 0 * errors[0], (errors, done), reverse=True)
        log_probs = self._log_probs(weights, observations, actions)[0]
        columns = observations, actions, log_probs, advantages, advantages + values
        return Learning(*learning[:2], *now), [jax.lax.collapse(x, 0, 2) for x in columns]

    def _log_probs(self, weights: PyTree, observations: Array, actions: Array) -> tuple:
        """Returns the log probabilities of the actions that were taken, and the mean entropy."""
        logs = nn.log_softmax(self.actor.apply(weights["actor"], observations))
        taken = jnp.take_along_axis(logs, actions[..., None], -1)[..., 0]
        return taken, -(jnp.exp(logs) * logs).sum(-1).mean()

    def _loss(self, weights: PyTree, observations: Array, actions: Array, *known: Array) -> Array:
        old_log_probs, advantages, targets = known
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        log_probs, entropy = self._log_probs(weights, observations, actions)
        ratios = jnp.exp(log_probs - old_log_probs)
        gain = jnp.minimum(ratios * advantages, ratios.clip(1 - CLIP, 1 + CLIP) * advantages)
        values = self.critic.apply(weights["critic"], observations)[..., 0]
        return 0.25 * ((values - targets) ** 2).mean() - gain.mean() - 0.01 * entropy

    def returns(self, actor_weights: PyTree, key: Array, episodes: int) -> Array:
        """Measures the returns of whole episodes, which neither PPO nor the guard sees."""

        def episode(key: Array) -> Array:
            def step(now: tuple) -> tuple:
                time, total, _, observation, state = now
                act_key, env_key = jax.random.split(jax.random.fold_in(key, time + 1))
                action = self.act(actor_weights, observation, act_key)
                *following, reward, ended, cut, _ = self.env.step(
                    env_key, state, action, self.config
                )
                return time + 1, total + DISCOUNT**time * reward, ~(ended | cut), *following

            start = 0, 0.0, True, *self.env.reset(jax.random.fold_in(key, 0), self.config)
            return jax.lax.while_loop(lambda now: now[2], step, start)[1]

        return jax.vmap(episode)(jax.random.split(key, episodes))


def training(ppo: PPO, guard: Any) -> Callable[[Array], tuple[PyTree, PyTree, Array]]:
    """Builds the function that trains one seed under the guard.

    For the start and each stage, that function returns the learner's actor, the deployed actor,
    and the gain that has been certified so far.
    """

    def params_of(learning: Learning) -> dict[str, Any]:
        return {"policy": learning.weights["actor"], "config": None}

    def stage(now: tuple, key: Array) -> tuple[tuple, tuple]:
        learning, state = now
        learn_key, guard_key = jax.random.split(key)
        learning = ppo.stage(learning, learn_key)
        state, _ = guard.step(state, params_of(learning), guard_key)
        record = learning.weights["actor"], state.params["policy"], state.certified
        return (learning, state), record

    def train(key: Array) -> tuple[PyTree, PyTree, Array]:
        init_key, run_key = jax.random.split(key)
        learning = ppo.init(init_key)
        start = learning, guard.init(params_of(learning))
        history = jax.lax.scan(stage, start, jax.random.split(run_key, ppo.stages))[1]
        # At the start, the first actor is deployed and nothing has been certified.
        first = learning.weights["actor"], learning.weights["actor"], jnp.zeros(())
        return jax.tree.map(lambda x, later: jnp.concatenate([x[None], later]), first, history)

    return train


def main() -> None:
    from matplotlib import pyplot

    ppo = PPO("CartPole-v1", steps=50_000, stages=6, envs=8, rate=2e-3)
    system = cb.continuous.from_gymnax(ppo.env, ppo.act, DISCOUNT, return_range=(0, 100))
    guard = cb.continuous.guard(system, attempts=ppo.stages, samples=256)
    seeds = jax.random.split(jax.random.key(0), 3)
    *actors, certified = jax.jit(jax.vmap(training(ppo, guard)))(seeds)

    def mean_return(actor: PyTree) -> Array:
        return ppo.returns(actor, jax.random.key(1), 64).mean()

    curves = jax.jit(jax.vmap(lambda history: jax.lax.map(mean_return, history)))
    learned, deployed = map(curves, actors)
    _, axes = pyplot.subplots()
    for seed in range(len(seeds)):
        gain = deployed[seed, -1] - deployed[seed, 0]
        print(f"seed {seed}: certified gain {certified[seed, -1]:.1f}, true gain {gain:.1f}")
        axes.plot(learned[seed], ":", color=f"C{seed}")
        axes.plot(deployed[seed], color=f"C{seed}", drawstyle="steps-post")
    axes.legend(["learner", "deployed"])
    axes.set(xlabel="stage", ylabel="discounted return")
    pyplot.savefig("compiled_ppo.png")


if __name__ == "__main__":
    main()
