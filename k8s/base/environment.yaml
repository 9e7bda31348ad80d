apiVersion: v1
kind: ConfigMap
metadata:
  name: baton-environment
data:
  BATON_API_KEYS_FILE: /keys/api-keys
  HF_HOME: /models
  PGHOST: postgres
  PGUSER: baton
  PGDATABASE: baton

  # These variables turn on Serve's fast path (gRPC and HAProxy).
  RAY_SERVE_THROUGHPUT_OPTIMIZED: "1"
  RAY_SERVE_ENABLE_HA_PROXY: "1"
  RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S: "60"
  RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S: "3600"
  RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS: "1"
  # The value's second line lets HAProxy notice when the client of an unstreamed request disconnects.
  RAY_SERVE_HAPROXY_BALANCE_ALGORITHM: "leastconn\n    no option splice-request"
  # Idle and refused connections count too. HAProxy does not start unless it may open 2.5 times as many files.
  RAY_SERVE_HAPROXY_MAXCONN: "24000"

  RAY_USAGE_STATS_ENABLED: "0"
  RAY_USAGE_STATS_REPORT_URL: http://127.0.0.1:9
