- op: replace
  path: /spec/serveConfigV2
  value: |
    http_options: {host: 0.0.0.0, port: 8000}
    applications:
      - name: baton
        import_path: serve_app:build_app
        args:
          model_applications: model-*
          store: postgresql://  # The PG* variables name the database.
          stages:  # The resource `front`, which only the CPU group has, keeps these stages off the GPU pods.
            Ingress:
              autoscaling: {min_replicas: 2}
              actor_options: &front {num_cpus: 1, resources: {front: 1}}
            Preprocess: {autoscaling: {min_replicas: 2}, actor_options: *front}
            Postprocess: {autoscaling: {min_replicas: 2}, actor_options: *front}
        deployments:
          - {name: Ingress, max_replicas_per_node: 1, user_config: {key_limits: {}}}
          - {name: Preprocess, max_replicas_per_node: 1}
          - {name: Postprocess, max_replicas_per_node: 1}
      - name: model-kimi
        import_path: serve_app:build_model
        route_prefix: null
        args:
          source: moonshotai/Kimi-K2.5
          name: kimi
          engine: vllm
          engine_args: {tensor_parallel_size: 8, pipeline_parallel_size: 2, distributed_executor_backend: ray}
          autoscaling: {min_replicas: 1, max_replicas: 2}
- op: replace
  path: /spec/rayClusterConfig/workerGroupSpecs/1/replicas
  value: 2
- op: replace
  path: /spec/rayClusterConfig/workerGroupSpecs/1/template/spec/containers/0/resources/limits
  value: {cpu: 64, memory: 1000Gi, nvidia.com/gpu: 8}
# A replica's second pod has only vLLM's workers, and so no Serve proxy. KubeRay's default probe asks the proxy, so that
# pod would never be Ready, and a disruption budget protects only Ready pods. With these two changes, a GPU pod is Ready
# as soon as its Ray node is, and gets no requests.
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/1/template/spec/containers/0/readinessProbe
  value: {httpGet: {path: /api/healthz, port: 52365}, periodSeconds: 5, timeoutSeconds: 5, failureThreshold: 10}
- op: remove
  path: /spec/rayClusterConfig/workerGroupSpecs/1/template/spec/containers/0/ports
