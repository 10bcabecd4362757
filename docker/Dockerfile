# From the checkout's root: docker build -f docker/Dockerfile --target cpu -t ema-sidecar:cpu .
# The other target is cuda. See docs/guides/containers.md.
#
# Debian's packages are not pinned, since a security update removes the older version.
# hadolint global ignore=DL3008
ARG BASE=debian:12-slim

FROM ${BASE} AS torch
ENV PATH=/opt/venv/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin \
    PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates python3 python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv
# pip's default torch is a CUDA build. An index of CPU builds makes the cpu target far smaller.
ARG TORCH_VERSION=2.11.0
ARG TORCH_INDEX_URL=""
# scikit-learn has the demo's data.
# hadolint ignore=DL3013
RUN pip install ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} "torch==$TORCH_VERSION" \
    && pip install 'numpy>=2' 'safetensors>=0.4' 'scikit-learn>=1.5' 'tqdm>=4'

FROM torch AS build
SHELL ["/bin/bash", "-o", "pipefail", "-c"]
WORKDIR /src
COPY scripts/setup scripts/
RUN scripts/setup --system-packages
COPY pyproject.toml .
RUN python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["build-system"]["requires"], sep="\n")' \
    >/tmp/requirements.txt \
    && pip install --requirement /tmp/requirements.txt
COPY . .
# packages.txt names the system packages that hold the libraries which were linked.
RUN --mount=type=cache,target=/root/.cache/ccache \
    pip wheel --verbose --no-deps --no-build-isolation --wheel-dir /out . \
    && ldd build/*/bin/libemad.so build/*/bin/emactl build/*/python/ema_sidecar/*.so \
    | awk '$3 ~ /^\/(usr\/)?lib\// { sub(/^\/usr/, "", $3); print "*" $3 }' | sort -u \
    | xargs dpkg-query --search | grep -v ^diversion | cut -d: -f1 | sort -u >/out/packages.txt

FROM torch AS runtime
RUN --mount=type=bind,from=build,source=/out,target=/out \
    apt-get update \
    && xargs apt-get install -y --no-install-recommends </out/packages.txt \
    && rm -rf /var/lib/apt/lists/* \
    && pip install --no-index /out/*.whl
# A new volume takes the owner and mode of the folder that it is mounted on.
RUN groupadd --gid 1000 ema \
    && useradd --no-log-init --create-home --uid 1000 --gid ema ema \
    && install -d -o ema -g ema -m 2770 /run/ema-sidecar /var/lib/ema-sidecar
WORKDIR /opt/ema-sidecar
COPY examples/demo examples/demo
USER 1000:1000
ENV EMA_SIDECAR_ADDRESS=unix:/run/ema-sidecar/emad.sock \
    EMA_SIDECAR_STATE_DIR=/var/lib/ema-sidecar
CMD ["emad"]

# CUDA's libraries come with torch, and NVIDIA's container toolkit mounts the driver.
FROM runtime AS cuda
RUN python -c 'import sys, torch; sys.exit(None if torch.version.cuda else "this target needs a CUDA build of torch")'
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
CMD ["emad", "--device", "cuda"]

FROM runtime AS cpu
