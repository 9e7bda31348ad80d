# Every proxy gives the whole graph's metrics, so only the head's is scraped.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: baton
spec:
  selector:
    # The job that cleans Redis after a cluster has the head's labels too, but for the node type.
    matchLabels: {app.kubernetes.io/part-of: baton, ray.io/node-type: head}
  podMetricsEndpoints:
    - port: serve
      path: /metrics
      interval: 15s
      authorization:
        credentials: {name: baton-keys, key: metrics-key}
