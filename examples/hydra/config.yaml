optimizer:
  lr: 0.1
  momentum: 0.0
seed: 0
steps: 40
range: [-1, 1]
label: lr${optimizer.lr}

hydra:
  run:
    # Hydra's files then outlast the run, and no two points share a folder.
    dir: ${oc.env:RUNYARD_OUTPUT_DIR,outputs}
