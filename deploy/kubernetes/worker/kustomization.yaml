# What worker-cpu and worker-gpu share.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - worker.yaml
  - autoscaler.yaml
