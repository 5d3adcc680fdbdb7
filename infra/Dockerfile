# From the checkout's root:
#   docker build -f infra/Dockerfile --target cpu -t eigenslide:0.1.0-cpu .
#   docker build -f infra/Dockerfile --target cuda -t eigenslide:0.1.0-cuda .

FROM python:3.14-slim-bookworm AS base
# KubeRay's probes call wget, and torch.compile calls a C compiler.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev procps wget \
    && rm -rf /var/lib/apt/lists/*
# Without this file, Ray's head asks the cloud's metadata address who hosts it.
RUN useradd --create-home --uid 1000 eigenslide \
    && install --directory --owner eigenslide /home/eigenslide/eigenslide-workspace \
    && echo '{}' > /home/eigenslide/ray_bootstrap_config.yaml
ENV PIP_NO_CACHE_DIR=1 RAY_USAGE_STATS_ENABLED=0 MLFLOW_DISABLE_TELEMETRY=true
WORKDIR /home/eigenslide
CMD ["eigenslide", "--help"]

FROM base AS cpu
RUN pip install --index-url https://download.pytorch.org/whl/cpu torch==2.16.0 torchvision==0.29.2
RUN --mount=target=/source,rw pip install '/source[postgres,transformers]'
USER 1000

# PyPI's torch brings its CUDA libraries, so only the driver comes from the host.
FROM base AS cuda
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
RUN pip install torch==2.16.0 torchvision==0.29.2
RUN --mount=target=/source,rw pip install '/source[postgres,transformers]'
USER 1000
