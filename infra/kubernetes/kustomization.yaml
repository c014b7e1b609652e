# kubectl apply -k infra/kubernetes, once the two secrets in docs/operations.md exist.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: hloflow
resources: [prefect.yaml, dask.yaml, runner.yaml, network.yaml]
images:
  # Name the image that you built from infra/Dockerfile and pushed.
  - name: hloflow
    newName: hloflow
    newTag: 0.1.0
patches:
  - target: {kind: Deployment}
    patch: |
      - op: add
        path: /spec/template/spec/securityContext
        value: {runAsNonRoot: true, runAsUser: 10001, seccompProfile: {type: RuntimeDefault}}
      - op: add
        path: /spec/template/spec/containers/0/securityContext
        value: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
      - op: add
        path: /spec/template/spec/automountServiceAccountToken
        value: false
      # A service named prefect would otherwise set PREFECT_* variables in every pod.
      - op: add
        path: /spec/template/spec/enableServiceLinks
        value: false
