http_options: {host: 0.0.0.0, port: 8000}
applications:
  - name: baton
    import_path: serve_app:build_app
    args:
      model_applications: model-*
      store: postgresql://  # The PG* variables say where.
      stages:  # Only the CPU group has the resource `front`.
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
