# Kimi K2.5 across two nodes of eight H100s, on a running Ray cluster: serve run configs/kimi-two-nodes.yaml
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
      store: postgresql://baton@postgres/baton
      models:
        - source: moonshotai/Kimi-K2.5
          name: kimi
          engine: vllm
          engine_args:
            tensor_parallel_size: 8
            pipeline_parallel_size: 2
            distributed_executor_backend: ray
