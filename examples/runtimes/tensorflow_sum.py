"""Adds up the ranks with TensorFlow.

runyard run -j 2x2 --runtime tensorflow tensorflow_sum.py
"""

import tensorflow as tf

strategy = tf.distribute.MultiWorkerMirroredStrategy()
rank = strategy.cluster_resolver.task_id
total = strategy.reduce("SUM", strategy.run(lambda: tf.constant(rank)), axis=None)
print(f"rank {rank} of {strategy.num_replicas_in_sync} has the sum {total}")
