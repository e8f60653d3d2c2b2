# Nothing reaches Inferlane's pods but what the policies below allow. The kubelet's probes always do.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: inferlane
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: inferlane
  policyTypes: [Ingress]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: inferlane-broker
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: inferlane
      app.kubernetes.io/component: broker
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: clients}]
      from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: inferlane
              app.kubernetes.io/component: gateway
        - namespaceSelector: {}
          podSelector:
            matchLabels:
              inferlane/client: "true"
    - ports: [{port: workers}]
      from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: inferlane
              app.kubernetes.io/component: worker
    - ports: [{port: metrics}]
      from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: monitoring
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: inferlane-gateway
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: inferlane
      app.kubernetes.io/component: gateway
  policyTypes: [Ingress]
  ingress:
    # From anywhere: the token guards these.
    - ports: [{port: http}, {port: grpc}]
