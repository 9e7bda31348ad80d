# Qwen3-8B on one GPU with 24 GB or more: serve run configs/gpu.yaml
http_options:
  host: 127.0.0.1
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
      models:
        - source: Qwen/Qwen3-8B
          engine: vllm
          engine_args:
            max_model_len: 32768
