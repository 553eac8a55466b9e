# Closes every port of the pod but iceveil's, even if the catalog still listens on all addresses.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: iceveil
spec:
  podSelector:
    matchLabels:
      iceveil/sidecar: "true"
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8180}]
    - ports: [{port: 9464}]
      from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: monitoring
