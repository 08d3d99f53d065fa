default: &shared
  reference_dir: ~/datasets
  options: {slurm: {container: none}}
campus:
  <<: *shared
  backend: slurm
  partitions: {global: batch, team: debug}
  resources: {big: {cpus: 16, gpus: 4}}
