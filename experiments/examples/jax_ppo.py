"""PPO wholly inside lax.scan, on Gymnasium's JAX CartPole. Needs jax, flax and optax.

python jax_ppo.py [seed]
"""

import sys

import jax
import jax.numpy as jnp
import optax
from flax import linen
from gymnasium.envs.phys2d.cartpole import CartPoleFunctional

import envfactory

ENVS, STEPS, EPOCHS, UPDATES, LONGEST = 32, 128, 8, 300, 500
SEED = int(sys.argv[1]) if sys.argv[1:] else 0

game = CartPoleFunctional()
config = envfactory.load_config("filters=mean_std", "rewards=normalize")
pipeline = envfactory.Pipeline.from_config(config, game.observation_space, game.action_space)
f = pipeline.functional(learn=True)


class Network(linen.Module):
    @linen.compact
    def __call__(self, seen):
        logits = linen.Dense(2, kernel_init=linen.initializers.zeros)(linen.tanh(linen.Dense(64)(seen)))
        return linen.log_softmax(logits), linen.Dense(1)(linen.tanh(linen.Dense(64)(seen)))[..., 0]


network, optimizer = Network(), optax.adam(optax.linear_schedule(3e-3, 0, UPDATES * EPOCHS))


def chosen(log_chances, actions):
    return jnp.take_along_axis(log_chances, actions[..., None], -1)[..., 0]


def play(carry, key):
    """An env that is `over` spends this step on its reset, as a Gymnasium vector env does."""
    weights, state, world, seen, time, over = carry
    acting, starting = jax.random.split(key)
    log_chances, value = network.apply(weights, seen)
    action = jax.random.categorical(acting, log_chances)
    state, command = f.act(state, action)
    moved = jax.vmap(game.transition, (0, 0, None))(world, command, None)
    world = jnp.where(over[:, None], jax.vmap(game.initial)(jax.random.split(starting, ENVS)), moved)
    # Paid only for staying up, the cart drifts off the track, too slowly for the discounted return to show it.
    state, following, reward = f.observe(state, world, 1 - abs(world[:, 0]) / 2.4, over)
    time, fell = jnp.where(over, 0, time + 1), jax.vmap(game.terminal, (0, None))(world, None)
    ends = fell | (time == LONGEST)
    surprise = reward + 0.99 * network.apply(weights, following)[1] * ~fell - value
    sample = seen, action, chosen(log_chances, action), value, ~over, surprise, ends, time * ends
    return (weights, state, world, following, time, ends), sample


def loss(weights, seen, action, old, value, real, advantage):
    """Advantages are not standardised: once the pole stays up they are noise, and the policy would follow it."""
    log_chances, guess = network.apply(weights, seen)
    ratio = jnp.exp(chosen(log_chances, action) - old)
    clipped = jnp.minimum(ratio * advantage, ratio.clip(0.8, 1.2) * advantage)
    return jnp.mean(real * (0.5 * (guess - value - advantage) ** 2 - clipped))


def update(carry, key):
    moments, rollout = carry
    (weights, *rest), (*batch, surprise, ends, lengths) = jax.lax.scan(play, rollout, jax.random.split(key, STEPS))

    def look_back(later, step):
        advantage = step[0] + 0.99 * 0.95 * later * ~step[1]
        return advantage, advantage

    def improve(carry, _):
        changes, moments = optimizer.update(jax.grad(loss)(carry[0], *batch, advantage), carry[1])
        return (optax.apply_updates(carry[0], changes), moments), None

    advantage = jax.lax.scan(look_back, jnp.zeros(ENVS), (surprise, ends), reverse=True)[1]
    weights, moments = jax.lax.scan(improve, (weights, moments), length=EPOCHS)[0]
    return (moments, (weights, *rest)), (lengths.sum(), ends.sum())


nothing, everyone = jnp.zeros((ENVS, 4)), jnp.ones(ENVS, bool)
for_weights, for_play = jax.random.split(jax.random.key(SEED))
weights = network.init(for_weights, nothing)
start = optimizer.init(weights), (weights, f.init(ENVS, like=nothing), nothing, nothing, jnp.zeros(ENVS, int), everyone)
(_, (weights, state, *_)), (steps, episodes) = jax.lax.scan(update, start, jax.random.split(for_play, UPDATES))

f.store(state)
pipeline.save("pipeline.safetensors")
print(f"mean steps of an episode in the last 30 updates: {steps[-30:].sum() / episodes[-30:].sum():.0f}")
