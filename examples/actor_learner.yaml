# From the repository's root, with NumPy installed: runyard run -f examples/actor_learner.yaml
# Four actors and a learner talk over the bus. One actor is killed, restarts alone and rejoins.
name: cartpole
restarts: 2
roles:
  learner:
    command: [examples/actor_learner.py, learn]
  actor:
    command: [examples/actor_learner.py, act, --die]
    nodes: 2
    procs: 2
    service: true
    restart_scope: worker
