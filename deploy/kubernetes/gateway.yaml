apiVersion: v1
kind: Service
metadata:
  name: inferlane-gateway
spec:
  # The requests of one sequence_id must reach one gateway.
  sessionAffinity: ClientIP
  selector:
    app.kubernetes.io/name: inferlane
    app.kubernetes.io/component: gateway
  ports:
    - {name: http, port: 8000, targetPort: http, appProtocol: http}
    - {name: grpc, port: 8001, targetPort: grpc, appProtocol: kubernetes.io/h2c}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: inferlane-gateway
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  selector:
    matchLabels:
      app.kubernetes.io/name: inferlane
      app.kubernetes.io/component: gateway
  template:
    metadata:
      labels:
        app.kubernetes.io/name: inferlane
        app.kubernetes.io/component: gateway
    spec:
      # Longer than the preStop sleep and drain_timeout_s together.
      terminationGracePeriodSeconds: 40
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: inferlane
              app.kubernetes.io/component: gateway
      containers:
        - name: gateway
          image: inferlane
          args:
            - gateway
            - /etc/inferlane/inferlane.toml
            - --connect=tcp://inferlane-broker:5570
            - --http=0.0.0.0:8000
            - --grpc=0.0.0.0:8001
            - --token-file=/run/inferlane/keys/token
            - --secret-key=/run/inferlane/keys/gateway.key_secret
            - --broker-key=/run/inferlane/keys/broker.key
            - --log-json
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
          # A new gateway takes no callers until it reaches the brokers and they have workers.
          startupProbe:
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 4
            failureThreshold: 130
          livenessProbe:
            httpGet: {path: /v2/health/live, port: http}
            timeoutSeconds: 5
          # Not /ready: one model without a worker would take every gateway out of the Service at once.
          readinessProbe:
            httpGet: {path: /v2/health/live, port: http}
            periodSeconds: 5
            timeoutSeconds: 4
          lifecycle:
            # Keeps serving until the Service has stopped sending callers here.
            preStop:
              sleep: {seconds: 5}
          resources:
            requests: {cpu: 500m, memory: 1536Mi}
            limits: {memory: 1536Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/inferlane, readOnly: true}
            - {name: keys, mountPath: /run/inferlane/keys, readOnly: true}
            - {name: spool, mountPath: /var/tmp}
      volumes:
        # For answers that callers have yet to read.
        - name: spool
          emptyDir: {sizeLimit: 17Gi}
        - name: config
          configMap: {name: inferlane-config}
        - name: keys
          secret: {secretName: inferlane-gateway, defaultMode: 0440}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: inferlane-gateway
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: inferlane
      app.kubernetes.io/component: gateway
