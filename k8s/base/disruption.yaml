# Ray's pods have no scale subresource, so a budget can only be a number that must stay.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: baton-cpu
spec:
  minAvailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: baton, app.kubernetes.io/component: cpu}
---
# While there is one GPU pod, this holds up a drain of its node. Raise `min_replicas` for the time.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: baton-gpu
spec:
  minAvailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: baton, app.kubernetes.io/component: gpu}
