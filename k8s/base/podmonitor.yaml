# Every proxy returns the metrics of the whole graph, so only the head's proxy is scraped.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: baton
spec:
  selector:
    # The job that cleans up Redis after a cluster has all of the head's labels except the node type.
    matchLabels: {app.kubernetes.io/part-of: baton, ray.io/node-type: head}
  podMetricsEndpoints:
    - port: serve
      path: /metrics
      interval: 15s
      authorization:
        credentials: {name: baton-keys, key: metrics-key}
