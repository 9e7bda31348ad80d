# Ray's pods have no scale subresource, so a budget can only be a fixed `minAvailable`.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: baton-cpu
spec:
  minAvailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: baton, app.kubernetes.io/component: cpu}
---
# While there is only one GPU pod, this blocks the drain of its node. Raise `min_replicas` during maintenance.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: baton-gpu
spec:
  minAvailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: baton, app.kubernetes.io/component: gpu}
