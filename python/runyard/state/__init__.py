"""Keeps a training's state with the agent, so that a fault costs one step."""
