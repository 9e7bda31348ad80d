# Several models that scale on their own, on a running Ray cluster: serve run configs/multi-model.yaml
# Each model is a Serve application of its own, so adding, changing or removing one restarts nothing else.
# The nodes need BATON_API_KEYS, and the database's password in PGPASSWORD.
http_options:
  host: 0.0.0.0  # A proxy must reach replicas on other nodes.
  port: 8000

# These variables turn on Serve's fast path (gRPC and HAProxy). The controller and the application both need them.
controller_options:
  runtime_env: &fast_path
    env_vars:
      RAY_SERVE_THROUGHPUT_OPTIMIZED: "1"
      RAY_SERVE_ENABLE_HA_PROXY: "1"
      RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S: "60"
      RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S: "3600"
      RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS: "1"
      # The value's second line lets HAProxy notice when the client of an unstreamed request disconnects.
      RAY_SERVE_HAPROXY_BALANCE_ALGORITHM: "leastconn\n    no option splice-request"

applications:
  - name: baton
    import_path: serve_app:build_app
    runtime_env: *fast_path
    args:
      model_applications: model-*
      store: postgresql://baton@postgres/baton
      stages:
        Ingress: {autoscaling: {min_replicas: 2}}
        Preprocess: {autoscaling: {}}
        Postprocess: {autoscaling: {}}
    deployments:
      - name: Ingress
        user_config:  # A change here restarts nothing.
          key_limits: {"*": 64}
          start_timeout_s: 60

  - name: model-qwen
    import_path: serve_app:build_model
    route_prefix: null
    runtime_env: *fast_path
    args:
      source: Qwen/Qwen3-8B
      name: qwen
      engine: vllm
      engine_args: {max_model_len: 32768}
      autoscaling: {min_replicas: 1, max_replicas: 4}

  - name: model-gpt-oss
    import_path: serve_app:build_model
    route_prefix: null
    runtime_env: *fast_path
    args:
      source: openai/gpt-oss-20b
      name: gpt-oss
      engine: vllm
      autoscaling: {min_replicas: 0, max_replicas: 4}
