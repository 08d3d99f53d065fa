# A runtime whose initializer fills a claim, and a TrainJob that reads it. It needs only the image's Python:
#   runyard run -f examples/kubeflow/pipeline.yaml -b kubernetes
#   runyard run -f examples/kubeflow/pipeline.yaml -b docker --mount /some/folder:/workspace
# Or, with `runyard controller` running:
#   kubectl apply -f examples/kubeflow/pipeline.yaml
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainingRuntime
metadata:
  name: counting
  labels:
    trainer.kubeflow.org/framework: python
spec:
  mlPolicy:
    numNodes: 1
  template:
    spec:
      volumeClaimPolicies:
        - templates:
            - metadata: {name: initializer}
              spec:
                accessModes: [ReadWriteOnce]
                resources: {requests: {storage: 1Gi}}
      replicatedJobs:
        - name: dataset-initializer
          template:
            metadata:
              labels: {trainer.kubeflow.org/trainjob-ancestor-step: dataset-initializer}
            spec:
              template:
                spec:
                  containers:
                    - name: dataset-initializer
                      image: python:3.12-slim
                      command: [sh, -c, 'seq "${STORAGE_URI#count://}" > /workspace/numbers']
                      volumeMounts: [{name: initializer, mountPath: /workspace}]
        - name: node
          dependsOn: [{name: dataset-initializer, status: Complete}]
          template:
            metadata:
              labels: {trainer.kubeflow.org/trainjob-ancestor-step: trainer}
            spec:
              template:
                spec:
                  containers:
                    - name: node
                      image: python:3.12-slim
                      volumeMounts: [{name: initializer, mountPath: /workspace}]
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: add-up
spec:
  runtimeRef: {name: counting, kind: TrainingRuntime}
  initializer:
    dataset: {storageUri: "count://100"}
  trainer:
    command: [python3, -c, "print('the sum is', sum(map(int, open('/workspace/numbers'))))"]
