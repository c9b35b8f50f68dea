# Targets: `full` converts and serves; `slim` serves the bundles baked into it, and has no PyTorch.
# Build from the repository's root. docs/deployment.md explains the arguments and secrets.

ARG BASE_IMAGE=docker.io/library/debian:bookworm-20250520-slim

FROM ${BASE_IMAGE} AS base
ARG EXTRA=openvino
ARG INTEL_DRIVERS=0
# The base image's tag pins the distribution, and these take its security updates.
RUN --mount=type=bind,source=docker/drivers,target=/drivers \
    packages="ca-certificates python3 python3-venv" \
    && if [ "$INTEL_DRIVERS" = 1 ]; then \
        packages="$packages ocl-icd-libopencl1 intel-opencl-icd libtbb12 $(find /drivers -name '*.deb')"; \
        [ -n "$(find /drivers -name 'libze1_*.deb' -o -name 'level-zero_*.deb')" ] || packages="$packages libze1"; \
    fi \
    && if [ "$EXTRA" = webgpu ]; then packages="$packages libvulkan1 mesa-vulkan-drivers"; fi \
    && apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends $packages \
    && apt-get clean && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --no-create-home --home-dir /cache ortserve \
    && install -d -o 10001 -g 0 -m 0775 /cache
# An older Level Zero loader installs without complaint, and then does not find the NPU.
RUN if [ -n "$(dpkg-query --show --showformat='${Version}' intel-level-zero-npu 2>/dev/null)" ]; then \
        loader=$(dpkg-query --show --showformat='${Version}\n' libze1 level-zero 2>/dev/null | sort -V | tail -n 1); \
        if ! dpkg --compare-versions "${loader:-0}" ge 1.17.17; then \
            echo "The NPU driver needs a Level Zero loader of 1.17.17 or later, and this image has ${loader:-none}." \
                "Put the libze1 package that the driver's release notes name in docker/drivers/." >&2; \
            exit 1; \
        fi; \
    fi
RUN mesa=$(dpkg-query --show --showformat='${Version}' mesa-vulkan-drivers 2>/dev/null); \
    if [ -n "$mesa" ] && dpkg --compare-versions "$mesa" lt 23; then \
        echo "Mesa $mesa is too old for WebGPU. Add --build-arg BASE_IMAGE=debian:13." >&2; \
        exit 1; \
    fi
# /cache is the only folder that the server writes to. GKE mounts NVIDIA's driver where the loader does not look.
ENV PATH=/opt/venv/bin:$PATH \
    HOME=/cache \
    TMPDIR=/cache \
    ORTSERVE_CACHE_DIR=/cache/ortserve \
    ORTSERVE_HOST=0.0.0.0 \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility

FROM base AS builder
ARG EXTRA=openvino
# `audio` and `heif` are left out, since their wheels hold GPL code.
ARG MORE_EXTRAS=cloud,grpc,otel
ARG PIP_EXTRA_INDEX_URL
COPY pyproject.toml constraints.txt README.md LICENSE docker/with-secrets /src/
COPY service /src/service
RUN --mount=type=secret,id=ca --mount=type=secret,id=env --mount=type=bind,source=docker/wheels,target=/wheels \
    export PIP_CONSTRAINT=/src/constraints.txt PIP_FIND_LINKS=/wheels PIP_NO_CACHE_DIR=1 \
    && python3 -m venv /opt/venv \
    && sh /src/with-secrets pip install "/src[${EXTRA}-runtime,${MORE_EXTRAS}]" \
    && cp -a /opt/venv /opt/runtime-venv \
    && sh /src/with-secrets pip install "/src[${EXTRA}]"

FROM builder AS bundles
ARG MODELS=models
COPY ${MODELS} /src/${MODELS}
RUN --mount=type=secret,id=ca --mount=type=secret,id=env \
    sh /src/with-secrets ortserve build "/src/${MODELS}" --out /models && chmod -R a+rX /models

FROM base AS server
USER 10001
WORKDIR /
VOLUME /cache
EXPOSE 8000
HEALTHCHECK --start-period=15m CMD ["python", "-c", "from urllib.request import urlopen; urlopen('http://127.0.0.1:8000/health/ready')"]
ENTRYPOINT ["ortserve"]
CMD ["serve", "/models"]

FROM server AS slim
COPY --from=builder /opt/runtime-venv /opt/venv
COPY --from=bundles /models /models

FROM server AS full
COPY --from=builder /opt/venv /opt/venv
COPY models /models
