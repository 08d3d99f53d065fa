"""Actors balance a pole with the learner's latest policy, and it learns from their episodes.

It needs only NumPy. The method is REINFORCE on a linear policy. See actor_learner.yaml.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import queue
import signal
import sys
from typing import Any

import numpy as np

import runyard

Array = Any
LONGEST_EPISODE = 200
GOAL = 190
EPISODES_PER_UPDATE = 32
MOST_UPDATES = 500
LEARNING_RATE = 0.1
DISCOUNT = 0.99
# The usual sizes of the cart's place and speed, and of the pole's angle and speed.
SCALE = np.array([1.0, 1.0, 0.1, 1.0])


def push(state: Array, to_the_right: bool) -> Array:
    """The cart and pole of Barto, Sutton and Anderson, 20 ms later."""
    _, speed, angle, spin = state
    cos, sin = np.cos(angle), np.sin(angle)
    thrust = ((10.0 if to_the_right else -10.0) + 0.05 * spin**2 * sin) / 1.1
    twist = (9.8 * sin - cos * thrust) / (0.5 * (4 / 3 - 0.1 * cos**2 / 1.1))
    return state + 0.02 * np.array([speed, thrust - 0.05 * twist * cos / 1.1, spin, twist])


def odds(weights: Array, states: Array) -> Array:
    return 1 / (1 + np.exp(-(states / SCALE) @ weights))


def play(weights: Array, rng: np.random.Generator) -> dict[str, Array]:
    state, states, actions = rng.uniform(-0.05, 0.05, 4), [], list[bool]()
    while len(actions) < LONGEST_EPISODE and abs(state[0]) < 2.4 and abs(state[2]) < 0.21:
        states.append(state)
        actions.append(rng.random() < odds(weights, state))
        state = push(state, actions[-1])
    return {"states": np.array(states), "actions": np.array(actions)}


def mean_length(episodes: list[dict[str, Array]]) -> float:
    return float(np.mean([len(episode["actions"]) for episode in episodes]))


def gradient(weights: Array, episodes: list[dict[str, Array]]) -> Array:
    states, actions = (
        np.concatenate([it[key] for it in episodes]) for key in ("states", "actions")
    )
    steps_left = np.concatenate([np.arange(len(it["actions"]), 0, -1) for it in episodes])
    returns = 1 - DISCOUNT**steps_left
    advantages = (returns - returns.mean()) / returns.std()
    slope = (advantages * (actions - odds(weights, states))) @ (states / SCALE)
    return slope / np.linalg.norm(slope)


def act(dies: bool) -> None:
    bus = runyard.bus.connect(topology="alone", attach_to="learner")
    # An actor that is slow, or has just restarted, skips to the newest weights.
    bus.subscribe("weights", latest=True)
    bus.barrier()
    rng = np.random.default_rng()
    while True:
        weights = bus.receive("weights")
        has_learned = weights.any()
        if dies and has_learned and os.environ["RANK"] == os.environ["RUNYARD_ATTEMPT"] == "0":
            os.kill(os.getpid(), signal.SIGKILL)
        bus.emit("episodes", [play(weights, rng) for _ in range(EPISODES_PER_UPDATE // 4)])


def say(line: str) -> None:
    """One write, since `print` makes two and a handler's thread could come between them."""
    sys.stdout.write(f"{line}\n")


def learn() -> None:
    bus = runyard.bus.connect(topology="alone")
    bus.on_join(lambda actor: say(f"actor {actor.node_id} has joined, attempt {actor.attempt}"))
    bus.on_leave(lambda actor: say(f"actor {actor.node_id} has left"))
    # Handlers take turns, so an actor's arrival is told before its first batch counts.
    batches: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()
    bus.on("episodes", lambda batch, actor: batches.put((batch, actor)), with_sender=True)
    bus.barrier()
    weights = np.zeros(4)
    # Every actor must see the pole stay up, so the run cannot end before a killed one is back.
    latest_lengths = {actor.node_id: 0.0 for actor in bus.peers}
    for update in range(MOST_UPDATES):
        episodes: list[dict[str, Array]] = []
        while len(episodes) < EPISODES_PER_UPDATE:
            # Again for each batch, since an actor plays one for each message that it gets.
            bus.emit("weights", weights)
            with contextlib.suppress(queue.Empty):
                batch, actor = batches.get(timeout=1)
                latest_lengths[actor.node_id] = mean_length(batch)
                episodes += batch
        length = mean_length(episodes)
        runyard.log(update=update, length=length)
        if update % 10 == 0:
            say(f"update {update}: the pole stays up for {length:.0f} steps")
        if min(latest_lengths.values()) >= GOAL:
            say(f"solved after {update} updates: {length:.0f} steps")
            return
        weights += LEARNING_RATE * gradient(weights, episodes)
    sys.exit("the pole still falls")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("role", choices=["act", "learn"])
    parser.add_argument("--die", action="store_true", help="SIGKILL one actor in its first attempt")
    args = parser.parse_args()
    if args.role == "act":
        act(args.die)
    else:
        learn()


if __name__ == "__main__":
    main()
