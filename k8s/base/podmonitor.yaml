# Every proxy gives the whole graph's metrics, so only the head's is scraped.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: baton
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: baton, app.kubernetes.io/component: head}
  podMetricsEndpoints:
    - port: serve
      path: /metrics
      interval: 15s
      authorization:
        credentials: {name: baton-keys, key: metrics-key}
