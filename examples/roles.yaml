# From the repository's root: runyard run -f examples/roles.yaml
# Actors play slot machines, and a learner works out from their results which one pays best.
name: bandit
restarts: 2
roles:
  prepare:
    command: [examples/bandit.py, prepare]
  learner:
    command: [examples/bandit.py, learn]
    after: [prepare]
  actor:
    command: [examples/bandit.py, act, --crash]
    after: [prepare]
    procs: 2
    service: true          # never ends by itself: it is stopped once the learner has finished
    restart_scope: worker  # an actor that crashes restarts alone, and the others carry on
