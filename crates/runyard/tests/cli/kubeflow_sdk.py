"""Uses Kubeflow's own SDK as a researcher would, and prints what it saw as JSON."""

import json

from kubeflow.trainer import CustomTrainer, TrainerClient


def train():
    import os

    import torch
    import torch.distributed as dist

    output_dir = "braces stay"
    dist.init_process_group("gloo")
    total = torch.tensor(dist.get_rank() + 1)
    dist.all_reduce(total)
    print(f"rank {os.environ['RANK']} has {total.item()}, and {output_dir}")
    dist.destroy_process_group()


client = TrainerClient()
runtimes = [runtime.name for runtime in client.list_runtimes()]
name = client.train(runtime="torch", trainer=CustomTrainer(func=train, num_nodes=2))
client.wait_for_job_status(name, status={"Running"}, timeout=200, polling_interval=1)
job = client.wait_for_job_status(name, timeout=200, polling_interval=1)
seen = {
    "runtimes": runtimes,
    "status": job.status,
    "steps": sorted(step.name for step in job.steps),
    "logs": "\n".join(client.get_job_logs(name, step="node-1")),
    "events": [event.reason for event in client.get_job_events(name)],
}
client.delete_job(name)
print(json.dumps(seen))
