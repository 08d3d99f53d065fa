# Where the project runs. Choose an entry with RUNYARD_CLUSTER, or give it a `detect` rule.
default:
  reference_dir: ~/datasets

slurm:
  backend: slurm
  runs_dir: ~/runs             # the nodes must share both
  reference_dir: ~/datasets

kubernetes:
  backend: kubernetes
  image: example.org/team/train:1    # it has torch, transformers, duckdb and pyarrow
  reference_dir: /data
  options: {claims: "data:/data", output_claim: runs}    # two ReadWriteMany claims
