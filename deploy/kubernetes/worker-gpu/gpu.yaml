apiVersion: apps/v1
kind: Deployment
metadata:
  name: inferlane-worker
spec:
  # There may be no spare GPU for a new pod, so an old one goes first.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: worker
          image: inferlane-cuda
          env:
            # A pod sees only its own GPU.
            - {name: DEVICE, value: "cuda:0"}
          resources:
            requests: {memory: 8Gi}
            limits: {memory: 8Gi, nvidia.com/gpu: 1}
