# Two models on one pool of GPUs. The second holds none while it is idle.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../base]
patches:
  - target: {kind: RayService}
    path: patch.yaml
