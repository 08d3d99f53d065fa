# All that a user of runyard needs in one namespace:
#   kubectl -n NAMESPACE apply -f role.yaml
#   kubectl -n NAMESPACE create rolebinding runyard --role runyard --user NAME
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: runyard
rules:
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [create, get, list, patch, deletecollection]
  # A run's state and outcome, and the agent. Setting an object's owner takes `delete`.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [create, get, list, watch, patch, delete, deletecollection]
  # runyard makes a pod of its own only to reach the files on an output claim.
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, get, list, watch, delete, deletecollection]
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
  # A lone worker's stdin, fetching files, and a Python Executor's tunnel.
  - apiGroups: [""]
    resources: [pods/attach, pods/exec, pods/portforward]
    verbs: [create, get]
  # A run's code, commands and variables are Secrets, which runyard never reads back.
  - apiGroups: [""]
    resources: [secrets, services]
    verbs: [create]
  # Events say why a pod waits. The other two let runyard size its own containers, and refuse a run that can never fit.
  - apiGroups: [""]
    resources: [events, limitranges, resourcequotas]
    verbs: [list]
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get]
  # Each run gets a service account of its own, with the pull secrets of `default`, which may use that run's state.
  # Kubernetes lets nobody grant a right that they lack. With account.yaml, these two rules are not needed.
  - apiGroups: [""]
    resources: [serviceaccounts]
    verbs: [create, get]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [roles, rolebindings]
    verbs: [create]
  # Only for the options `new_claims` and `pod_group`, and for a TrainJob whose runtime is in the cluster.
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [create]
  - apiGroups: [scheduling.x-k8s.io, scheduling.volcano.sh]
    resources: [podgroups]
    verbs: [create]
  - apiGroups: [trainer.kubeflow.org]
    resources: [trainingruntimes]
    verbs: [get]
