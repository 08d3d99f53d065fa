name: prepare
resources: {cpus: 2}
tasks:
  collect: {command: [collect.py, //reference/docstrings/raw]}
  clean:
    command: [prepare.py, //reference/docstrings/raw, //reference/docstrings/clean]
    after: [collect]
    resources: {cpus: 2}
    retries: 1
