apiVersion: apps/v1
kind: Deployment
metadata:
  name: catalog
spec:
  template:
    spec:
      containers:
        - name: catalog
          # Each catalog has its own setting for the address that it listens on.
          env:
            - {name: QUARKUS_HTTP_HOST, value: 127.0.0.1}
          # The catalog must outlast iceveil's shutdown.delay, and the calls accepted during it.
          lifecycle:
            preStop:
              sleep: {seconds: 30}
