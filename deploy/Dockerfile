# From the repository's root:
#   docker build --file deploy/Dockerfile --target cpu --tag tallow:cpu .
#   docker build --file deploy/Dockerfile --target cuda --tag tallow:cuda .
#   docker build --file deploy/Dockerfile --target router --tag tallow:router .

FROM rust:1.100-trixie AS build-cpu
WORKDIR /source
COPY . .
RUN cargo build --locked --release --bin tallow

FROM rust:1.100-trixie AS build-cuda
RUN apt-get update && apt-get install --yes --no-install-recommends python3-venv && rm -rf /var/lib/apt/lists/*
RUN python3 -m venv /venv && /venv/bin/pip install --no-cache-dir --no-deps --target /nccl nvidia-nccl-cu13==2.32.3
WORKDIR /source
COPY . .
RUN CUDA_HOME="$(scripts/setup-cuda)" cargo build --locked --release --features cuda --bin tallow

FROM python:3.12-slim-trixie AS router
RUN pip install --no-cache-dir vllm-router==0.2.0
USER 10001
ENTRYPOINT ["vllm-router"]

FROM debian:trixie-slim AS base
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --home-dir /data --create-home tallow
ENV TALLOW_HOST=0.0.0.0 TALLOW_DATA_DIR=/data HF_HOME=/data/models
USER 10001
VOLUME /data
EXPOSE 8080
ENTRYPOINT ["tallow"]
CMD ["serve"]

# The NVIDIA Container Toolkit brings the driver.
FROM base AS cuda
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility TALLOW_DEVICE=cuda
COPY --from=build-cuda /nccl/nvidia/nccl/lib/libnccl.so.2 /usr/lib/libnccl.so
COPY --from=build-cuda /source/target/release/tallow /usr/local/bin/

FROM base AS cpu
COPY --from=build-cpu /source/target/release/tallow /usr/local/bin/
