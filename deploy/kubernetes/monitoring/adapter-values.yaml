# Values for prometheus-adapter's Helm chart. They give the autoscalers the longest wait of any model on
# any broker, averaged over a minute.
rules:
  external:
    - seriesQuery: inferlane_queue_oldest_age_seconds{namespace!=""}
      resources:
        overrides:
          namespace: {resource: namespace}
      metricsQuery: max(avg_over_time(<<.Series>>{<<.LabelMatchers>>}[1m]))
