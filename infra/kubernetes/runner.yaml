# Serves the work pool of ../prefect.yaml. Each run's driver is a process here; Dask does the work.
apiVersion: apps/v1
kind: Deployment
metadata: {name: runner, labels: {dask: keys}}
spec:
  selector:
    matchLabels: {app: runner}
  template:
    metadata:
      labels: {app: runner}
    spec:
      containers:
        - name: runner
          image: hloflow
          command: [prefect, worker, start, --pool, hloflow, --type, process, --limit, "4"]
          envFrom:
            - secretRef: {name: store}
            - configMapRef: {name: dask-tls}
          env:
            - {name: PREFECT_API_URL, value: "http://prefect:4200/api"}
            - name: PREFECT_API_AUTH_STRING
              valueFrom:
                secretKeyRef: {name: prefect, key: auth-string}
            - {name: DASK_DISTRIBUTED__DASHBOARD__LINK, value: "http://127.0.0.1:8787/status"}
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 4Gi}
