# A TrainJob on a stock runtime, which needs no other file. With PyTorch installed:
#   runyard run -f examples/kubeflow/trainjob.yaml
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: all-reduce
  annotations:
    runyard/restarts: "2"
    runyard/hang-timeout: 5m
spec:
  runtimeRef:
    name: torch-distributed
  trainer:
    numNodes: 2
    numProcPerNode: 2
    command: [torchrun, --no-python, python3, -c]
    args:
      - |
        import torch
        import torch.distributed as dist

        dist.init_process_group("gloo")
        total = torch.tensor(dist.get_rank())
        dist.all_reduce(total)
        print(f"rank {dist.get_rank()} of {dist.get_world_size()}: the ranks add up to {total.item()}")
        dist.destroy_process_group()
