{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "iceveil.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "iceveil.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "iceveil.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8181}]
      {{- with .Values.networkPolicy.clients }}
      from: {{ toJson . }}
      {{- end }}
    {{- /* With no scrapers there is no rule, since an empty list of peers lets everyone in. */}}
    {{- with .Values.networkPolicy.scrapers }}
    - ports: [{port: 9464}]
      from: {{ toJson . }}
    {{- end }}
{{- if not .Values.networkPolicy.catalog.external }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "iceveil.name" . }}-catalog
  namespace: {{ .Values.networkPolicy.catalog.namespace | default .Release.Namespace | quote }}
  labels:
    {{- include "iceveil.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{ toJson .Values.networkPolicy.catalog.podLabels }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: {{ .Release.Namespace | quote }}
          podSelector:
            matchLabels:
              {{- include "iceveil.selector" . | nindent 14 }}
    {{- with .Values.networkPolicy.catalog.alsoAllow }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end }}
{{- end }}
