apiVersion: apps/v1
kind: Deployment
metadata: {name: scheduler, labels: {dask: keys}}
spec:
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: scheduler}
  template:
    metadata:
      labels: {app: scheduler}
    spec:
      containers:
        - name: scheduler
          image: hloflow
          command:
            [dask, scheduler, --protocol, tls, --host, 0.0.0.0, --port, "8786",
             --dashboard-address, "0.0.0.0:8787", --preload, hloflow.flows.dashboard]
          envFrom:
            - configMapRef: {name: dask-tls}
          readinessProbe:
            tcpSocket: {port: 8787}
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {memory: 2Gi}
---
apiVersion: v1
kind: Service
metadata: {name: scheduler}
spec:
  selector: {app: scheduler}
  ports: [{name: dask, port: 8786}, {name: dashboard, port: 8787}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: worker, labels: {dask: keys}}
spec:
  replicas: 2
  selector:
    matchLabels: {app: worker}
  template:
    metadata:
      labels: {app: worker}
    spec:
      containers:
        - name: worker
          image: hloflow
          # Dask would count mapped files against a limit of its own; hloflow plans by the pod's.
          command:
            [dask, worker, "tls://scheduler:8786", --nthreads, "2", --memory-limit, "0",
             --no-dashboard, --preload, hloflow.flows.dashboard]
          envFrom:
            - secretRef: {name: store}
            - configMapRef: {name: dask-tls}
          resources:
            requests: {cpu: "2", memory: 8Gi}
            limits: {memory: 8Gi}
