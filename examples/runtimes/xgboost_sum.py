"""Adds up the ranks with XGBoost, then fits one model to every worker's rows.

runyard run -j 2x2 --runtime xgboost xgboost_sum.py
"""

import os

import numpy as np
import xgboost
from xgboost import collective

with collective.CommunicatorContext(
    dmlc_tracker_uri=os.environ["DMLC_TRACKER_URI"],
    dmlc_tracker_port=int(os.environ["DMLC_TRACKER_PORT"]),
    dmlc_task_id=os.environ["DMLC_TASK_ID"],
):
    rank = collective.get_rank()
    (total,) = collective.allreduce(np.array([rank]), collective.Op.SUM)
    print(f"rank {rank} of {collective.get_world_size()} has the sum {total}")

    rows = np.random.default_rng(rank).normal(size=(1000, 4))
    data = xgboost.DMatrix(rows, label=rows[:, 0] > rows[:, 1])
    xgboost.train(
        {"objective": "binary:logistic"}, data, num_boost_round=3, evals=[(data, "train")]
    )
