# From the repository's root: runyard run -f examples/train.yaml
# The last rank crashes once. All four restart, and resume from the checkpoint.
name: train
command: [examples/train.py, --crash-at, "120"]
nodes: 2
procs: 2
restarts: 3
