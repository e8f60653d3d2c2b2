# From the repository's root:
#   docker build -f deploy/Dockerfile -t inferlane:0.1.0 .
#   docker build -f deploy/Dockerfile -t inferlane-cuda:0.1.0 --target cuda .

FROM python:3.11-slim-bookworm AS build
COPY . /src
RUN python -m venv /opt/inferlane \
    && /opt/inferlane/bin/pip install --no-cache-dir -c /src/constraints.txt '/src[all]'

FROM python:3.11-slim-bookworm AS common
# Process 1 ignores signals that it has no handler for, so without tini a worker could not be stopped
# while it loads.
RUN apt-get update \
    && apt-get install -y --no-install-recommends tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --home-dir /tmp --no-create-home inferlane \
    && install -d -o inferlane -g inferlane -m 700 /var/lib/inferlane
COPY --from=build /opt/inferlane /opt/inferlane
COPY cli/inferlane_cli/data/digits.onnx /models/
ENV PATH=/opt/inferlane/bin:$PATH ORT_DISABLE_TELEMETRY=1
# Sinks note their positions in /var/lib/inferlane.
ENV XDG_STATE_HOME=/var/lib
ENTRYPOINT ["tini", "--", "inferlane"]
CMD ["demo"]

FROM common AS cuda
# CUDA and cuDNN come as wheels. NVIDIA's container toolkit mounts the host's driver.
# CUDA 13 needs driver 580 or later. For driver 525 or later, build with --build-arg CUDA=12.
ARG CUDA=13
RUN PIP_NO_CACHE_DIR=1 inferlane install-runtime cuda --cuda $CUDA
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001

FROM common AS cpu
USER 10001:10001
