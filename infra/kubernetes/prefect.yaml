# The Prefect server, on a PostgreSQL database of yours.
apiVersion: apps/v1
kind: Deployment
metadata: {name: prefect}
spec:
  selector:
    matchLabels: {app: prefect}
  template:
    metadata:
      labels: {app: prefect}
    spec:
      containers:
        - name: prefect
          image: hloflow
          command: [prefect, server, start, --host, 0.0.0.0, --port, "4200"]
          env:
            - name: PREFECT_SERVER_DATABASE_CONNECTION_URL
              valueFrom:
                secretKeyRef: {name: prefect, key: database-url}
            - name: PREFECT_SERVER_API_AUTH_STRING
              valueFrom:
                secretKeyRef: {name: prefect, key: auth-string}
            - {name: PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS, value: "http://127.0.0.1:4200"}
            - {name: PREFECT_SERVER_UI_API_URL, value: /api}
            - {name: PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT, value: "false"}
          readinessProbe:
            httpGet: {path: /api/health, port: 4200}
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {memory: 2Gi}
---
apiVersion: v1
kind: Service
metadata: {name: prefect}
spec:
  selector: {app: prefect}
  ports: [{name: http, port: 4200}]
