# A Service of its own, so that exposing the gateway does not expose the metrics.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "iceveil.name" . }}-metrics
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "iceveil.labels" . | nindent 4 }}
    iceveil/metrics: gateway
spec:
  clusterIP: None
  selector:
    {{- include "iceveil.selector" . | nindent 4 }}
  ports:
    - {name: metrics, port: 9464, targetPort: iceveil-admin}
{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "iceveil.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "iceveil.labels" . | nindent 4 }}
    {{- with .Values.serviceMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      {{- include "iceveil.selector" . | nindent 6 }}
      iceveil/metrics: gateway
  endpoints:
    - {port: metrics, interval: 30s}
{{- end }}
