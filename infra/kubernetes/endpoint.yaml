# Serves a name, and follows it. docs/deploying.md says which secrets it needs.
apiVersion: apps/v1
kind: Deployment
metadata: {name: endpoint}
spec:
  selector:
    matchLabels: {app: endpoint}
  template:
    metadata:
      labels: {app: endpoint}
    spec:
      # After SIGTERM, the running requests have this long to finish.
      terminationGracePeriodSeconds: 300
      containers:
        - name: endpoint
          image: hloflow-endpoint
          args: [$(BUNDLE), --key, /signing/key.pub]
          ports: [{name: http, containerPort: 8000}]
          envFrom:
            - secretRef: {name: endpoint}
          volumeMounts: [{name: signing, mountPath: /signing, readOnly: true}]
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            # The Service goes on sending requests for a moment after the pod is told to end.
            preStop: {exec: {command: [sleep, "5"]}}
          resources:
            # A switch holds two bundles at once: allow three times the weights, and the caches.
            requests: {cpu: "2", memory: 8Gi}
            limits: {memory: 8Gi}
      volumes: [{name: signing, secret: {secretName: signing-key}}]
---
apiVersion: v1
kind: Service
metadata: {name: endpoint}
spec:
  selector: {app: endpoint}
  ports: [{name: http, port: 8000}]
