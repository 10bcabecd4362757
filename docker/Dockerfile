# The daemon, emactl, the Python package and the demo, as scripts/setup builds them.
FROM debian:12-slim
COPY . /opt/ema-sidecar
WORKDIR /opt/ema-sidecar
RUN CCACHE_DISABLE=1 PIP_NO_CACHE_DIR=1 scripts/setup \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 ema \
    && install -d -o ema -g ema -m 700 /run/ema-sidecar /var/lib/ema-sidecar
USER ema
ENV PATH=/opt/ema-sidecar/.venv/bin:$PATH \
    EMA_SIDECAR_ADDRESS=unix:/run/ema-sidecar/emad.sock \
    EMA_SIDECAR_STATE_DIR=/var/lib/ema-sidecar
CMD ["emad"]
