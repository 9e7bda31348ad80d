groups:
  - name: baton
    rules:
      - alert: BatonNotScraped
        expr: absent(baton_replicas)
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "No Baton server answers a scrape."}
      - alert: BatonModelFailed
        expr: baton_model_state{state="failed"} == 1
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.model }} cannot start. `serve status` says why."}
      - alert: BatonReplicasMissing
        expr: baton_replicas{state="running"} < ignoring (state) baton_replicas{state="wanted"}
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.deployment }} has fewer replicas than it should."}
      - alert: BatonServerErrors
        expr: >-
          sum by (model) (rate(baton_errors_total{error=~"BatonError|Unavailable|StoreDown|Abandoned|Poisonous"}[5m]))
          / sum by (model) (rate(baton_requests_total[5m])) > 0.02
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "Over 2% of the requests to {{ $labels.model }} fail through no fault of theirs."}
      - alert: BatonSlowFirstToken
        expr: histogram_quantile(0.95, sum by (model, le) (rate(baton_time_to_first_token_seconds_bucket[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "One in twenty requests to {{ $labels.model }} waits over 10 s for a token."}
      - alert: BatonBadToolCalls
        expr: >-
          sum by (model) (rate(baton_tool_calls_total{outcome!~"valid|unchecked"}[30m]))
          / sum by (model) (rate(baton_tool_calls_total[30m])) > 0.05
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "Over 5% of the calls by {{ $labels.model }} do not fit their tool."}
