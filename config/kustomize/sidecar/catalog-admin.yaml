# The way in to the catalog's own management API: `kubectl port-forward`, which reaches the pod's loopback.
# It goes around iceveil, so it is bound to nobody until you say who.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: iceveil-catalog-admin
rules:
  - {apiGroups: [apps], resources: [deployments], verbs: [get]}
  - {apiGroups: [""], resources: [pods], verbs: [get, list]}
  - {apiGroups: [""], resources: [pods/portforward], verbs: [get, create]}
