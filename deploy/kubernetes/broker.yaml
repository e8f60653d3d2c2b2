apiVersion: v1
kind: Service
metadata:
  name: inferlane-broker
spec:
  # The name resolves to every broker, and clients and workers connect to each.
  clusterIP: None
  # A broker is ready only once it has workers, so they must be able to find it before.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: inferlane
    app.kubernetes.io/component: broker
  ports:
    - {name: clients, port: 5570, targetPort: clients}
    - {name: workers, port: 5571, targetPort: workers}
    - {name: metrics, port: 9570, targetPort: metrics}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: inferlane-broker
spec:
  serviceName: inferlane-broker
  replicas: 2
  podManagementPolicy: Parallel
  # Cluster DNS may give a replaced pod's old address for 30 s. The next broker must stay that long.
  minReadySeconds: 40
  selector:
    matchLabels:
      app.kubernetes.io/name: inferlane
      app.kubernetes.io/component: broker
  template:
    metadata:
      labels:
        app.kubernetes.io/name: inferlane
        app.kubernetes.io/component: broker
    spec:
      # Longer than drain_timeout_s.
      terminationGracePeriodSeconds: 35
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
              app.kubernetes.io/component: broker
      containers:
        - name: broker
          image: inferlane
          args:
            - broker
            - /etc/inferlane/inferlane.toml
            - --bind=tcp://0.0.0.0:5570
            - --worker-bind=tcp://0.0.0.0:5571
            - --metrics=0.0.0.0:9570
            - --log-json
          ports:
            - {name: clients, containerPort: 5570}
            - {name: workers, containerPort: 5571}
            - {name: metrics, containerPort: 9570}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            failureThreshold: 30
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 3
          resources:
            # The memory is twice max_queue_mb. A CPU limit would only add stalls.
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/inferlane, readOnly: true}
            - {name: keys, mountPath: /run/inferlane/keys, readOnly: true}
            - {name: clients, mountPath: /run/inferlane/clients, readOnly: true}
            - {name: workers, mountPath: /run/inferlane/workers, readOnly: true}
      volumes:
        - name: config
          configMap: {name: inferlane-config}
        - name: keys
          secret: {secretName: inferlane-broker, defaultMode: 0440}
        - name: clients
          configMap: {name: inferlane-clients}
        - name: workers
          configMap: {name: inferlane-workers}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: inferlane-broker
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: inferlane
      app.kubernetes.io/component: broker
