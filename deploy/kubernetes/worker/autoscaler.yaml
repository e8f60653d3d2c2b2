# The metric comes from prometheus-adapter, set up with monitoring/adapter-values.yaml.
# Without it, the workers stay at minReplicas.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: inferlane-worker
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: inferlane-worker
  minReplicas: 2
  maxReplicas: 16
  metrics:
    - type: External
      external:
        metric: {name: inferlane_queue_oldest_age_seconds}
        target: {type: Value, value: 100m}
  # Queue age is not proportional to load: it is near zero with enough workers, and soars with one too few.
  # So these limits set the steps, and the metric little more than their direction.
  behavior:
    scaleUp:
      policies:
        - {type: Percent, value: 50, periodSeconds: 60}
    scaleDown:
      stabilizationWindowSeconds: 600
      policies:
        - {type: Pods, value: 1, periodSeconds: 300}
