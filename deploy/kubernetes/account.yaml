# A service account for the runs of users who may not make Roles, such as those who have the built-in `edit` role:
#   kubectl -n NAMESPACE apply -f account.yaml
#   runyard run -b kubernetes -o service_account=runyard ...
# A Role cannot name runs that do not exist yet, so this account's pods may change any ConfigMap or Job in the namespace.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: runyard
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: runyard-pods
rules:
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, list, watch, patch, delete]
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [get, list, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: runyard-pods
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: runyard-pods}
subjects:
  - {kind: ServiceAccount, name: runyard}
