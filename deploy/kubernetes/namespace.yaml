apiVersion: v1
kind: Namespace
metadata:
  name: inferlane
  labels:
    pod-security.kubernetes.io/enforce: restricted
    # Enforcement refuses only pods. This reports a faulty template when it is applied.
    pod-security.kubernetes.io/warn: restricted
