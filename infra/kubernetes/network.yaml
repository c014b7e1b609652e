# Prefect's API is plain HTTP, so only this namespace may reach the pods.
# `kubectl port-forward` still reaches the UI and the dashboard.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: this-namespace-only}
spec:
  podSelector: {}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {}
