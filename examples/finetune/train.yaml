name: finetune
command: [finetune.py, //reference/docstrings/clean, --out, "{output_dir}"]
nodes: 2
procs: auto
resources: {cpus: 1}
restarts: 3
hang_timeout: 2m
preload: [torch, transformers]
