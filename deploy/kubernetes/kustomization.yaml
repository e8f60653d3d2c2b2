# Make keys/ first: see docs/deploy.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: inferlane

resources:
  - namespace.yaml
  - broker.yaml
  - gateway.yaml
  - network.yaml
  # Add worker-gpu for NVIDIA GPUs, beside this or in its place.
  - worker-cpu

images:
  - name: inferlane
    newTag: 0.1.0
  - name: inferlane-cuda
    newTag: 0.1.0

# These files are read at the start. A generated name changes with its contents, which replaces the pods.
configMapGenerator:
  - name: inferlane-config
    files:
      - inferlane.toml
  - name: inferlane-clients
    files:
      - keys/clients/gateway.key
      - keys/clients/app.key
  - name: inferlane-workers
    files:
      - keys/workers/worker.key

secretGenerator:
  - name: inferlane-broker
    files:
      - keys/broker.key_secret
  - name: inferlane-worker
    files:
      - keys/workers/worker.key_secret
      - keys/broker.key
  - name: inferlane-gateway
    files:
      - keys/clients/gateway.key_secret
      - keys/broker.key
      - keys/token
