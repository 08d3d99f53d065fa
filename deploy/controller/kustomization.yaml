# Name your image here, and then: kubectl apply -k deploy/controller
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [rbac.yaml, deployment.yaml]
images:
  - name: runyard
    newName: example.org/team/runyard
    newTag: "1"
