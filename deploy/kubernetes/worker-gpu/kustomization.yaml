apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../worker
nameSuffix: -gpu
labels:
  - pairs: {inferlane/device: gpu}
    includeSelectors: true
patches:
  - path: gpu.yaml
