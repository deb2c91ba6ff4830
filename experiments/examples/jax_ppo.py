"""PPO wholly inside lax.scan, on gymnax's CartPole. Needs the extra gymnax, and optax.

python jax_ppo.py [seed]
"""

import sys

import jax
import jax.numpy as jnp
import optax
from flax import linen

import envfactory

STEPS, EPOCHS, UPDATES = 128, 8, 200
GAMMA = 0.998  # with less, the cart drifts off the track too slowly for the discounted return to show it
SEED = int(sys.argv[1]) if sys.argv[1:] else 0

env = envfactory.make_functional("gymnax", "num_envs=32", f"rewards.normalize.gamma={GAMMA}")
evaluation = envfactory.make_eval(env, "num_envs=100")


class Network(linen.Module):
    @linen.compact
    def __call__(self, seen):
        logits = linen.Dense(2, kernel_init=linen.initializers.zeros)(linen.tanh(linen.Dense(64)(seen)))
        return linen.log_softmax(logits), linen.Dense(1)(linen.tanh(linen.Dense(64)(seen)))[..., 0]


network, optimizer = Network(), optax.adam(optax.linear_schedule(3e-3, 0, UPDATES * EPOCHS))


def chosen(log_chances, actions):
    return jnp.take_along_axis(log_chances, actions[..., None], -1)[..., 0]


def play(carry, key):
    """An episode that was only cut off is still worth the value of its last observation."""
    weights, state, seen = carry
    log_chances, value = network.apply(weights, seen)
    action = jax.random.categorical(key, log_chances)
    state, following, reward, terminated, truncated, info = env.step(state, action)
    surprise = reward + GAMMA * network.apply(weights, info["final_obs"])[1] * ~terminated - value
    sample = seen, action, chosen(log_chances, action), value, surprise, terminated | truncated
    return (weights, state, following), sample


def loss(weights, seen, action, old, value, advantage):
    """Advantages are not standardised: once the pole stays up they are noise, and the policy would follow it."""
    log_chances, guess = network.apply(weights, seen)
    ratio = jnp.exp(chosen(log_chances, action) - old)
    clipped = jnp.minimum(ratio * advantage, ratio.clip(0.8, 1.2) * advantage)
    return jnp.mean(0.5 * (guess - value - advantage) ** 2 - clipped)


def update(carry, key):
    moments, rollout = carry
    (weights, *rest), (*batch, surprise, ends) = jax.lax.scan(play, rollout, jax.random.split(key, STEPS))

    def look_back(later, step):
        advantage = step[0] + GAMMA * 0.95 * later * ~step[1]
        return advantage, advantage

    def improve(carry, _):
        changes, moments = optimizer.update(jax.grad(loss)(carry[0], *batch, advantage), carry[1])
        return (optax.apply_updates(carry[0], changes), moments), None

    advantage = jax.lax.scan(look_back, jnp.zeros(env.num_envs), (surprise, ends), reverse=True)[1]
    weights, moments = jax.lax.scan(improve, (weights, moments), length=EPOCHS)[0]
    return (moments, (weights, *rest)), None


@jax.jit
def train(key):
    for_env, for_weights, for_play = jax.random.split(key, 3)
    state, seen = env.reset(for_env)
    weights = network.init(for_weights, seen)
    start = optimizer.init(weights), (weights, state, seen)
    return jax.lax.scan(update, start, jax.random.split(for_play, UPDATES))[0][1][:2]


@jax.jit
def score(weights, key):
    """The mean return of each env's first episode, under the likeliest actions."""

    def act(carry, _):
        state, seen, *_, info = evaluation.step(carry[0], network.apply(weights, carry[1])[0].argmax(-1))
        return (state, seen), (info["episode"]["r"], info["_episode"])

    returns, ended = jax.lax.scan(act, evaluation.reset(key), length=500)[1]
    return jnp.take_along_axis(returns, ended.argmax(0)[None], 0).mean()


for_training, for_scoring = jax.random.split(jax.random.key(SEED))
weights, state = train(for_training)
env.store(state)
env.pipeline.save("pipeline.safetensors")
print(f"mean return of 100 episodes: {score(weights, for_scoring):.0f}")
