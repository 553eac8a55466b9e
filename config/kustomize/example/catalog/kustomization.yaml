# Stands for the manifests that you already have. It is not a complete Polaris installation.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - catalog.yaml
labels:
  - pairs:
      iceveil/sidecar: "true"
