# kubectl apply -k infra/kubernetes, once the secrets in docs/deploying.md exist.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: hloflow
resources: [prefect.yaml, dask.yaml, runner.yaml, endpoint.yaml, network.yaml]
images:
  # Name the image that you built from infra/Dockerfile and pushed.
  - name: hloflow
    newName: hloflow
    newTag: 0.3.0
  # And the one from infra/endpoint.Dockerfile.
  - name: hloflow-endpoint
    newName: hloflow-endpoint
    newTag: 0.3.0
# Prefect's password travels with each task, and whoever reaches Dask can run code on the workers.
configMapGenerator:
  - name: dask-tls
    literals:
      - DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION=True
      - DASK_DISTRIBUTED__COMM__TLS__CA_FILE=/keys/tls.crt
      - DASK_DISTRIBUTED__COMM__TLS__CLIENT__CERT=/keys/tls.crt
      - DASK_DISTRIBUTED__COMM__TLS__CLIENT__KEY=/keys/tls.key
      - DASK_DISTRIBUTED__COMM__TLS__SCHEDULER__CERT=/keys/tls.crt
      - DASK_DISTRIBUTED__COMM__TLS__SCHEDULER__KEY=/keys/tls.key
      - DASK_DISTRIBUTED__COMM__TLS__WORKER__CERT=/keys/tls.crt
      - DASK_DISTRIBUTED__COMM__TLS__WORKER__KEY=/keys/tls.key
patches:
  - target: {kind: Deployment, labelSelector: dask=keys}
    patch: |
      - op: add
        path: /spec/template/spec/volumes
        value: [{name: keys, secret: {secretName: dask-keys, defaultMode: 0440}}]
      - op: add
        path: /spec/template/spec/containers/0/volumeMounts
        value: [{name: keys, mountPath: /keys, readOnly: true}]
  - target: {kind: Deployment}
    patch: |
      - op: add
        path: /spec/template/spec/securityContext
        value: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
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
