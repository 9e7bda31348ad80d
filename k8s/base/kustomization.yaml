# Qwen3-8B, one GPU for each replica. See docs/kubernetes.md for the secrets that it needs.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [environment.yaml, model-cache.yaml, rayservice.yaml, disruption.yaml, podmonitor.yaml]
