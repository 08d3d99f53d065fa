apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata: {name: train}
spec:
  runtimeRef: {name: plain, kind: TrainingRuntime}
  trainer: {command: [torchrun, --no-python, echo, trained]}
