# promtool test rules deploy/prometheus/alerts_test.yml
rule_files: [alerts.yml]
evaluation_interval: 10s

tests:
  - name: Failures count, and what producers chose does not
    interval: 1m
    input_series:
      - {series: 'inferlane_requests_total{model="a", outcome="ok"}', values: '0+90x20'}
      - {series: 'inferlane_requests_total{model="a", outcome="model_failed"}', values: '0+10x20'}
      - {series: 'inferlane_requests_total{model="b", outcome="ok"}', values: '0+99x20'}
      - {series: 'inferlane_requests_total{model="b", outcome="model_failed"}', values: '0+1x20'}
      - {series: 'inferlane_requests_total{model="b", outcome="dropped"}', values: '0+50x20'}
      - {series: 'inferlane_requests_total{model="idle", outcome="model_failed"}', values: '7x20'}
    alert_rule_test:
      - {alertname: InferlaneErrors, eval_time: 4m, exp_alerts: []}
      - alertname: InferlaneErrors
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, model: a}
            exp_annotations:
              summary: 10% of the requests for a fail.
              action: Find the error code with `inferlane status`; the errors that clients get name the fix.

  - name: Misses are a share of all brokers' requests
    interval: 1m
    input_series:
      - {series: 'inferlane_requests_total{instance="0", model="a", outcome="ok"}', values: '0+98x20'}
      - {series: 'inferlane_requests_total{instance="1", model="a", outcome="deadline_exceeded"}', values: '0+2x20'}
      - {series: 'inferlane_requests_total{instance="0", model="b", outcome="ok"}', values: '0+999x20'}
      - {series: 'inferlane_requests_total{instance="1", model="b", outcome="deadline_exceeded"}', values: '0+1x20'}
    alert_rule_test:
      - {alertname: InferlaneDeadlineMisses, eval_time: 4m, exp_alerts: []}
      - alertname: InferlaneDeadlineMisses
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, model: a}
            exp_annotations:
              summary: 2% of the requests for a miss their deadline.
              action: If the time goes in the queue, add workers. If it goes in the run, allow more or use a faster device.

  - name: A model is served while any broker has a worker, and a restart is let pass
    interval: 30s
    input_series:
      - {series: 'inferlane_model_ready{instance="0", model="a"}', values: '1 0 1 0x10'}
      - {series: 'inferlane_model_ready{instance="0", model="b"}', values: '0x14'}
      - {series: 'inferlane_model_ready{instance="1", model="b"}', values: '1x14'}
    alert_rule_test:
      - {alertname: InferlaneNoWorkers, eval_time: 50s, exp_alerts: []}
      - alertname: InferlaneNoWorkers
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, model: a}
            exp_annotations:
              summary: No worker serves a.
              action: Start a worker, or read its log for why it cannot load the model or reach a broker.

  - name: A growing or a full queue fires, and a draining or a brisk one does not
    interval: 30s
    input_series:
      - {series: 'inferlane_queue_requests{model="growing"}', values: '0+100x20'}
      - {series: 'inferlane_queue_oldest_age_seconds{model="growing"}', values: '0+1x20'}
      - {series: 'inferlane_queue_requests{model="full"}', values: '5000x20'}
      - {series: 'inferlane_queue_oldest_age_seconds{model="full"}', values: '45x20'}
      - {series: 'inferlane_queue_requests{model="draining"}', values: '5000-100x20'}
      - {series: 'inferlane_queue_oldest_age_seconds{model="draining"}', values: '20-1x20'}
      - {series: 'inferlane_queue_requests{model="brisk"}', values: '0+100x20'}
      - {series: 'inferlane_queue_oldest_age_seconds{model="brisk"}', values: '0.1x20'}
    alert_rule_test:
      - {alertname: InferlaneQueueGrowing, eval_time: 2m, exp_alerts: []}
      - alertname: InferlaneQueueGrowing
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, model: growing}
            exp_annotations:
              summary: Requests for growing wait 10s for a worker.
              action: Add workers, or have live streams drop their oldest requests.
          - exp_labels: {severity: warning, model: full}
            exp_annotations:
              summary: Requests for full wait 45s for a worker.
              action: Add workers, or have live streams drop their oldest requests.

  - name: A loss that several brokers see counts once
    interval: 1m
    input_series:
      - {series: 'inferlane_worker_restarts_total{instance="0"}', values: '0x4 2x10 3+1x10'}
      - {series: 'inferlane_worker_restarts_total{instance="1"}', values: '0x4 2x10 3+1x10'}
    alert_rule_test:
      - {alertname: InferlaneCrashLoop, eval_time: 12m, exp_alerts: []}
      - alertname: InferlaneCrashLoop
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: Workers were lost more than 3 times in 10 minutes.
              action: Read the logs for why. Look for a memory limit, a broken device, or requests ending as worker_lost.

  - name: A stream that went on, or has since ended, at another broker is not silent
    interval: 10s
    input_series:
      - {series: 'inferlane_stream_idle_seconds{instance="0", model="a", stream="door"}', values: '0+10x6'}
      - {series: 'inferlane_stream_idle_seconds{instance="0", model="a", stream="yard"}', values: '0+10x6'}
      - {series: 'inferlane_stream_idle_seconds{instance="1", model="a", stream="yard"}', values: '0x6'}
      - {series: 'inferlane_stream_ended_seconds{instance="1", model="a", stream="door"}', values: '5+10x6'}
      - {series: 'inferlane_stream_idle_seconds{instance="0", model="a", stream="gate"}', values: '5+10x6'}
      - {series: 'inferlane_stream_ended_seconds{instance="1", model="b", stream="gate"}', values: '0+10x6'}
    alert_rule_test:
      - {alertname: InferlaneStreamSilent, eval_time: 30s, exp_alerts: []}
      - alertname: InferlaneStreamSilent
        eval_time: 40s
        exp_alerts:
          - exp_labels: {severity: warning, model: a, stream: door}
            exp_annotations:
              summary: Stream door has had no input for 40s.
              action: Check its producer and source. If the stream also lags, the producer is waiting for the service.

  - name: Long runs that end are progress
    interval: 10s
    input_series:
      - {series: 'inferlane_worker_stalled_seconds{worker="stuck"}', values: '0+10x6'}
      - {series: 'inferlane_worker_stalled_seconds{worker="slow"}', values: '0 10 20 0 10 20 0'}
    alert_rule_test:
      - {alertname: InferlaneWorkerStuck, eval_time: 30s, exp_alerts: []}
      - alertname: InferlaneWorkerStuck
        eval_time: 50s
        exp_alerts:
          - exp_labels: {severity: critical, worker: stuck}
            exp_annotations:
              summary: Worker stuck has work, and has answered none for 50s.
              action: Check its device, and kill it; its requests go to other workers. Lower run_timeout_s to do so sooner.

  - name: Other jobs' targets are left alone
    interval: 30s
    input_series:
      - {series: 'up{job="inferlane", instance="0"}', values: '1 0x10'}
      - {series: 'up{job="inferlane", instance="1"}', values: '1x11'}
      - {series: 'up{job="other", instance="2"}', values: '0x11'}
    alert_rule_test:
      - {alertname: InferlaneBrokerDown, eval_time: 1m, exp_alerts: []}
      - alertname: InferlaneBrokerDown
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, job: inferlane, instance: "0"}
            exp_annotations:
              summary: Broker 0 does not answer scrapes.
              action: Restart it, or check that --metrics listens where Prometheus can reach it.

  - name: Brokers that service discovery has removed are missed, in their own namespace
    interval: 30s
    input_series:
      - {series: 'up{job="inferlane", namespace="gone", instance="0"}', values: '1 1 stale'}
      - {series: 'up{job="inferlane", namespace="gone", instance="1"}', values: '1x4 stale'}
      - {series: 'up{job="inferlane", namespace="fewer", instance="0"}', values: '1 1 stale'}
      - {series: 'up{job="inferlane", namespace="fewer", instance="1"}', values: '1x20'}
      - {series: 'up{job="inferlane", namespace="replaced", instance="0"}', values: '1x4 stale 1x15'}
    alert_rule_test:
      - {alertname: InferlaneNoBrokers, eval_time: 3m, exp_alerts: []}
      - {alertname: InferlaneBrokerDown, eval_time: 4m, exp_alerts: []}
      - alertname: InferlaneNoBrokers
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: gone}
            exp_annotations:
              summary: No broker is up in gone.
              action: Start the brokers, or check that Prometheus finds them under the job inferlane.

  - name: The last broker's absence is one alert, however long it lasts
    interval: 1m
    input_series:
      - {series: 'up{job="inferlane", namespace="a", instance="0"}', values: '1 1 stale'}
      - {series: 'up{job="other", instance="1"}', values: '1x400'}
    alert_rule_test:
      - alertname: InferlaneNoBrokers
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: a}
            exp_annotations:
              summary: No broker is up in a.
              action: Start the brokers, or check that Prometheus finds them under the job inferlane.
      - alertname: InferlaneNoBrokers
        eval_time: 6h10m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No broker is up.
              action: Start the brokers, or check that Prometheus finds them under the job inferlane.

  - name: A camera that sends only errors fires, beside busy ones; one that loses a frame now and then does not
    interval: 30s
    input_series:
      - {series: 'inferlane_stream_requests_total{model="a", stream="door", outcome="ok"}', values: '0+150x4 600x15'}
      - {series: 'inferlane_stream_requests_total{model="a", stream="door", outcome="upstream"}', values: '_x5 3+3x15'}
      - {series: 'inferlane_stream_requests_total{model="a", stream="yard", outcome="ok"}', values: '0+700x20'}
      - {series: 'inferlane_stream_requests_total{model="a", stream="yard", outcome="upstream"}', values: '0+50x20'}
      - {series: 'inferlane_stream_requests_total{model="a", stream="ended", outcome="upstream"}', values: '9x20'}
      - {series: 'inferlane_requests_total{model="a", outcome="ok"}', values: '0+700x20'}
      - {series: 'inferlane_requests_total{model="a", outcome="upstream"}', values: '0+53x20'}
    alert_rule_test:
      - {alertname: InferlaneSourceFailing, eval_time: 4m, exp_alerts: []}
      - alertname: InferlaneSourceFailing
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, model: a, stream: door}
            exp_annotations:
              summary: 100% of what stream door sends to a is errors.
              action: Check the camera or other source. `inferlane status` and the log of its producer have the error.

  - name: A model that gets only errors fires once, under its stream if that has a name
    interval: 30s
    input_series:
      - {series: 'inferlane_stream_requests_total{model="a", stream="door", outcome="upstream"}', values: '0+5x10'}
      - {series: 'inferlane_requests_total{model="a", outcome="upstream"}', values: '0+5x10'}
      - {series: 'inferlane_requests_total{model="b", outcome="upstream"}', values: '0+5x10'}
    alert_rule_test:
      - alertname: InferlaneSourceFailing
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: warning, model: a, stream: door}
            exp_annotations:
              summary: 100% of what stream door sends to a is errors.
              action: Check the camera or other source. `inferlane status` and the log of its producer have the error.
          - exp_labels: {severity: warning, model: b}
            exp_annotations:
              summary: 100% of what is sent to b is errors.
              action: Check the camera or other source. `inferlane status` and the log of its producer have the error.

  - name: A sink that cannot publish fires until its server is back, and is not taken for a source
    interval: 30s
    input_series:
      - series: 'inferlane_stream_requests_total{model="(unknown)", stream="sink:events", outcome="upstream"}'
        values: '0+30x10 300x10'
      - {series: 'inferlane_requests_total{model="(unknown)", outcome="upstream"}', values: '0+30x10 300x10'}
    alert_rule_test:
      - {alertname: InferlaneSinkFailing, eval_time: 1m, exp_alerts: []}
      - {alertname: InferlaneSourceFailing, eval_time: 4m, exp_alerts: []}
      - alertname: InferlaneSinkFailing
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, stream: "sink:events"}
            exp_annotations:
              summary: sink:events cannot publish, and loses results once retry_s has passed.
              action: Check its server. `inferlane status` and the sink's log have the reason.
      - {alertname: InferlaneSinkFailing, eval_time: 7m, exp_alerts: []}

  - name: A failed reload fires once it lasts, on any broker, until it is mended
    interval: 1m
    input_series:
      - {series: 'inferlane_reload_failed{instance="0", model="a"}', values: '0 0 1 1 1 1 0 0'}
      - {series: 'inferlane_reload_failed{instance="1", model="a"}', values: '0x7'}
      - {series: 'inferlane_reload_failed{instance="0", model="b"}', values: '0x7'}
    alert_rule_test:
      - {alertname: InferlaneReloadFailed, eval_time: 2m30s, exp_alerts: []}
      - alertname: InferlaneReloadFailed
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: warning, model: a}
            exp_annotations:
              summary: The last change to a is not in effect.
              action: Read why in `inferlane status`. The version before it serves on, but a restart would take the new one.
      - {alertname: InferlaneReloadFailed, eval_time: 7m, exp_alerts: []}
