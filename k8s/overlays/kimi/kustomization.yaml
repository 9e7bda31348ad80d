# Kimi K2.5, two nodes of eight H100s for each replica.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../base]
patches:
  - target: {kind: RayService}
    path: patch.yaml
  # A replica ends with either of its pods. So neither pod of a single replica may go, and only one of two replicas' four.
  - target: {kind: PodDisruptionBudget, name: baton-gpu}
    patch: |
      - {op: replace, path: /spec/minAvailable, value: 3}
