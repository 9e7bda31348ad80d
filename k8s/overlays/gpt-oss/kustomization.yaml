# gpt-oss-120b, one GPU with 80 GB for each replica.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../base]
patches:
  - target: {kind: RayService}
    path: patch.yaml
