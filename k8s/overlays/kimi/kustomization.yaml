# Kimi K2.5, two nodes of eight H100s for each replica.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../base]
patches:
  - target: {kind: RayService}
    path: patch.yaml
  # A replica stops if either of its two pods does. A minimum of 3 protects both pods of a single replica, and lets only
  # one of two replicas' four pods be evicted at a time.
  - target: {kind: PodDisruptionBudget, name: baton-gpu}
    patch: |
      - {op: replace, path: /spec/minAvailable, value: 3}
