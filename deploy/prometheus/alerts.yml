# Rules add up the brokers of one namespace, since those share their workers and streams.
groups:
  - name: inferlane
    rules:
      - alert: InferlaneErrors
        # Drops are the producer's choice. Upstream errors and deadline misses have their own rules.
        expr: |
          sum by (namespace, model) (
            rate(inferlane_requests_total{outcome!~"ok|dropped|upstream|deadline_exceeded"}[5m])
          ) / sum by (namespace, model) (rate(inferlane_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests for {{ $labels.model }} fail."
          action: Find the error code with `inferlane status`; the errors that clients get name the fix.

      - alert: InferlaneDeadlineMisses
        expr: |
          sum by (namespace, model) (rate(inferlane_requests_total{outcome="deadline_exceeded"}[5m]))
            / sum by (namespace, model) (rate(inferlane_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests for {{ $labels.model }} miss their deadline."
          action: If the time goes in the queue, add workers. If it goes in the run, allow more or use a faster device.

      - alert: InferlaneNoWorkers
        expr: max by (namespace, model) (inferlane_model_ready) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "No worker serves {{ $labels.model }}."
          action: Start a worker, or read its log for why it cannot load the model or reach a broker.

      - alert: InferlaneReloadFailed
        expr: max by (namespace, model) (inferlane_reload_failed) == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "The last change to {{ $labels.model }} is not in effect."
          action: Read why in `inferlane status`. The version before it serves on, but a restart would take the new one.

      - alert: InferlaneQueueGrowing
        # A queue that has reached its limit grows no more, so a long wait is enough by itself.
        expr: |
          max by (namespace, model) (inferlane_queue_oldest_age_seconds) > 1
            and sum by (namespace, model) (deriv(inferlane_queue_requests[2m])) > 0
          or max by (namespace, model) (inferlane_queue_oldest_age_seconds) > 30
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: "Requests for {{ $labels.model }} wait {{ $value | humanizeDuration }} for a worker."
          action: Add workers, or have live streams drop their oldest requests.

      - alert: InferlaneCrashLoop
        expr: max by (namespace) (increase(inferlane_worker_restarts_total[10m])) > 3
        labels: {severity: critical}
        annotations:
          summary: Workers were lost more than 3 times in 10 minutes.
          action: Read the logs for why. Look for a memory limit, a broken device, or requests ending as worker_lost.

      - alert: InferlaneStreamSilent
        # A stream may have ended on another broker since. Brokers are scraped in turn, so compare moments.
        expr: |
          min by (namespace, model, stream) (inferlane_stream_idle_seconds) > 30
          unless on (namespace, stream)
            max by (namespace, stream) (timestamp(inferlane_stream_ended_seconds) - inferlane_stream_ended_seconds)
            > max by (namespace, stream) (timestamp(inferlane_stream_idle_seconds) - inferlane_stream_idle_seconds)
        labels: {severity: warning}
        annotations:
          summary: "Stream {{ $labels.stream }} has had no input for {{ $value | humanizeDuration }}."
          action: Check its producer and source. If the stream also lags, the producer is waiting for the service.

      - alert: InferlaneSourceFailing
        # A producer that sends only skip(error=...) is not silent, and InferlaneErrors leaves it out.
        # The second part is for producers without series of their own, such as unnamed streams.
        expr: |
          sum by (namespace, model, stream) (
            rate(inferlane_stream_requests_total{outcome="upstream", stream!~"sink:.*"}[2m])
          )
            / sum by (namespace, model, stream) (rate(inferlane_stream_requests_total[2m])) > 0.9
          or on (namespace, model)
          sum by (namespace, model) (rate(inferlane_requests_total{outcome="upstream", model!="(unknown)"}[2m]))
            / sum by (namespace, model) (rate(inferlane_requests_total[2m])) > 0.9
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of what {{ with $labels.stream }}stream {{ . }} sends{{ else }}is
            sent{{ end }} to {{ $labels.model }} is errors.
          action: Check the camera or other source. `inferlane status` and the log of its producer have the error.

      - alert: InferlaneSinkFailing
        # A sink adds one error a second to its stream while it cannot publish.
        expr: |
          sum by (namespace, stream) (
            rate(inferlane_stream_requests_total{outcome="upstream", stream=~"sink:.*"}[1m])
          ) > 0.5
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.stream }} cannot publish, and loses results once retry_s has passed."
          action: Check its server. `inferlane status` and the sink's log have the reason.

      - alert: InferlaneWorkerStuck
        expr: max by (namespace, worker) (inferlane_worker_stalled_seconds) > 30
        labels: {severity: critical}
        annotations:
          summary: "Worker {{ $labels.worker }} has work, and has answered none for {{ $value | humanizeDuration }}."
          action: Check its device, and kill it; its requests go to other workers. Lower run_timeout_s to do so sooner.

      - alert: InferlaneBrokerDown
        # Without a broker, none of the rules above has anything to go by.
        expr: up{job="inferlane"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Broker {{ $labels.instance }} does not answer scrapes."
          action: Restart it, or check that --metrics listens where Prometheus can reach it.

      - alert: InferlaneNoBrokers
        # Service discovery removes a broker that is gone, and `up` with it. So this looks for a namespace that
        # had a broker in the last six hours, and failing that, for no broker anywhere.
        expr: |
          (
            group by (namespace) (last_over_time(up{job="inferlane"}[6h]))
            unless group by (namespace) (up{job="inferlane"} == 1)
          ) or on () absent(up{job="inferlane"} == 1)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "No broker is up{{ with $labels.namespace }} in {{ . }}{{ end }}."
          action: Start the brokers, or check that Prometheus finds them under the job inferlane.
