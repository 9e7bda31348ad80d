# Kimi K2.5, two nodes of eight H100s for each replica.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../base]
patches:
  - target: {kind: RayService}
    path: patch.yaml
