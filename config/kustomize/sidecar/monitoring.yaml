# A Service of its own, so that exposing the catalog does not expose the metrics.
apiVersion: v1
kind: Service
metadata:
  name: iceveil-metrics
  labels:
    app.kubernetes.io/name: iceveil
    iceveil/metrics: sidecar
spec:
  clusterIP: None
  selector:
    iceveil/sidecar: "true"
  ports:
    - {name: metrics, port: 9464, targetPort: iceveil-admin}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: iceveil
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      iceveil/metrics: sidecar
  endpoints:
    - {port: metrics, interval: 30s}
