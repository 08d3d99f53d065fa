roles:
  learner: {command: [page.py]}
  actor:
    command: [python3, -c, "import page; page.bus.emit('rollout', 'rollout')"]
