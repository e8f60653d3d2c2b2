apiVersion: apps/v1
kind: Deployment
metadata:
  name: inferlane-worker
spec:
  # The autoscaler sets the replicas.
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  selector:
    matchLabels:
      app.kubernetes.io/name: inferlane
      app.kubernetes.io/component: worker
  template:
    metadata:
      labels:
        app.kubernetes.io/name: inferlane
        app.kubernetes.io/component: worker
    spec:
      # Longer than run_timeout_s.
      terminationGracePeriodSeconds: 70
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
              app.kubernetes.io/component: worker
      containers:
        - name: worker
          image: inferlane
          args:
            - worker
            - /etc/inferlane/inferlane.toml
            - --broker=tcp://inferlane-broker:5571
            - --device=$(DEVICE)
            - --health=0.0.0.0:9571
            - --secret-key=/run/inferlane/keys/worker.key_secret
            - --broker-key=/run/inferlane/keys/broker.key
            - --log-json
          env:
            - {name: DEVICE, value: cpu}
          ports:
            - {name: health, containerPort: 9571}
          # Ten minutes to load the models and join a broker. Liveness is not checked until then.
          startupProbe:
            httpGet: {path: /readyz, port: health}
            periodSeconds: 2
            failureThreshold: 300
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: health}
            periodSeconds: 5
            timeoutSeconds: 3
          resources:
            # A CPU worker takes its thread count from the limit.
            requests: {cpu: "2", memory: 2Gi}
            limits: {cpu: "2", memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/inferlane, readOnly: true}
            - {name: keys, mountPath: /run/inferlane/keys, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: config
          configMap: {name: inferlane-config}
        - name: keys
          secret: {secretName: inferlane-worker, defaultMode: 0440}
        # For the providers' caches, pipeline functions, and a copy of each model (two during a reload).
        - name: tmp
          emptyDir: {sizeLimit: 10Gi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: inferlane-worker
spec:
  maxUnavailable: 25%
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: inferlane
      app.kubernetes.io/component: worker
