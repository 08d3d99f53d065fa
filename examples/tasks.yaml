# Counts the primes below 100,000 in 100 shards, on two nodes: runyard run -f examples/tasks.yaml
name: primes
nodes: 2
tasks:
  split:
    command: cd {output_dir} && seq 2 99999 | split -l 1000 - shard-
  factor:
    glob: "{output_dir}/shard-??"    # looked for once `split` has ended
    after: [split]
    command: factor < {} > {}.factors
    retries: 2
  pick:
    after_each: [factor]             # the same items, each as soon as its own factors are there
    command: awk 'NF == 2' {}.factors > {}.primes
  merge:
    after: [pick]
    command: echo $(cat {output_dir}/*.primes | wc -l) primes
