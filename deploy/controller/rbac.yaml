apiVersion: v1
kind: Namespace
metadata:
  name: runyard-system
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: runyard-controller
  namespace: runyard-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: runyard-controller
rules:
  - apiGroups: [trainer.kubeflow.org]
    resources: [trainjobs, trainingruntimes, clustertrainingruntimes]
    verbs: [get, list, watch]
  - apiGroups: [trainer.kubeflow.org]
    resources: [trainjobs/status]
    verbs: [patch]
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [create, get, list, watch, patch, delete]
  # A run's state, the outline of its plan, and the agent.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [create, get, list, watch, patch, delete]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  # It makes Secrets for each run, and reads back the copy of its runtime. It can list none.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create, get]
  - apiGroups: [""]
    resources: [services]
    verbs: [create]
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [create, get]
  - apiGroups: [""]
    resources: [events]
    verbs: [create, list]
  # Each run gets a service account of its own, with the pull secrets of `default`, which may use that run's state.
  - apiGroups: [""]
    resources: [serviceaccounts]
    verbs: [create, get]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [roles, rolebindings]
    verbs: [create]
  - apiGroups: [scheduling.x-k8s.io, scheduling.volcano.sh]
    resources: [podgroups]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: runyard-controller
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: runyard-controller}
subjects:
  - {kind: ServiceAccount, name: runyard-controller, namespace: runyard-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: runyard-controller-election
  namespace: runyard-system
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create, get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: runyard-controller-election
  namespace: runyard-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: runyard-controller-election}
subjects:
  - {kind: ServiceAccount, name: runyard-controller, namespace: runyard-system}
