apiVersion: apps/v1
kind: Deployment
metadata:
  name: catalog
spec:
  replicas: 2
  selector:
    matchLabels: {app: catalog}
  template:
    metadata:
      labels: {app: catalog}
    spec:
      containers:
        - name: catalog
          image: apache/polaris
          envFrom:
            - secretRef: {name: catalog}
          ports:
            - {name: http, containerPort: 8181}
            - {name: health, containerPort: 8182}
          readinessProbe:
            httpGet: {path: /q/health/ready, port: health}
          securityContext:
            runAsNonRoot: true
            runAsUser: 10000
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
---
apiVersion: v1
kind: Service
metadata:
  name: catalog
spec:
  selector: {app: catalog}
  ports:
    - {name: http, port: 8181, targetPort: http}
