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
        # Time held is left out. It is bounded by `max_hold_s`, and the next two alerts cover it.
        expr: >-
          histogram_quantile(0.95, sum by (model, le) (rate(baton_unheld_time_to_first_token_seconds_bucket[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "One in twenty requests to {{ $labels.model }} waits over 10 s for a token, besides any hold."}
      - alert: BatonOverCapacity
        # The mean keeps a short dip, such as when an agent compacts its history, from resetting the alert.
        expr: >-
          sum by (model) (avg_over_time(baton_working_set_tokens[5m]))
          > sum by (model) (avg_over_time(baton_kv_capacity_tokens[5m]))
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "The conversations of {{ $labels.model }} do not fit its KV cache. Add replicas."}
      - alert: BatonHoldsOverdue
        expr: sum by (model) (increase(baton_overdue_holds_total[10m])) > 0
        for: 15m
        labels: {severity: critical}
        annotations: {summary: "Requests to {{ $labels.model }} are held for longer than `max_hold_s`. Add replicas."}
      - alert: BatonBadToolCalls
        expr: >-
          sum by (model) (rate(baton_tool_calls_total{outcome!~"valid|unchecked"}[30m]))
          / sum by (model) (rate(baton_tool_calls_total[30m])) > 0.05
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "Over 5% of the calls by {{ $labels.model }} do not fit their tool."}
