# syntax=docker/dockerfile:1
# UNTESTED: no image has been built from this file. docs/guides/deployment.md has its use.

# Serves artifacts. It holds nothing of CUDA: NVIDIA's container runtime mounts the driver, with NVML for the metrics.
FROM python:3.11-slim-bookworm AS runtime
ENV NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    XDG_CACHE_HOME=/cache
# The cache is open to all, since a platform may choose another user.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends tini \
    && rm -r /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home soar \
    && mkdir --mode 1777 /cache
RUN --mount=source=deploy/requirements-runtime.txt,target=/requirements.txt \
    pip install --no-cache-dir --requirement /requirements.txt
# One mount for the whole context, since soar/runtime and soar/models are links to their neighbours.
RUN --mount=target=/source,rw pip install --no-cache-dir --no-deps /source
USER 10001
# As process 1, SOAR would ignore SIGTERM while it compiles or loads. GPUStack's command follows this, and names soar.
ENTRYPOINT ["tini", "--"]
CMD ["soar", "--help"]

# Also compiles, which needs only torch's CPU build.
FROM runtime AS full
ARG TORCH=2.13.0
# The release that this torch's CUDA build names. docs/internals/testing.md lists those whose kernels have passed on a GPU.
ARG TRITON=3.7.1
USER 0
RUN --mount=target=/source,rw \
    pip install --no-cache-dir --no-deps --index-url https://download.pytorch.org/whl/cpu "torch==$TORCH" \
    && pip install --no-cache-dir "triton==$TRITON" /source
USER 10001

# Empty, unless --build-context model=FOLDER replaces it.
FROM scratch AS model

# The first stage of a model's image. Of all that it holds, only the artifact is kept.
FROM full AS compile
ARG MODEL=HuggingFaceTB/SmolLM2-135M-Instruct
ARG TARGET=sm90
ARG FLAGS=""
# A folder's files arrive as root's, and may be private.
# hadolint ignore=DL3002
USER 0
# hadolint ignore=SC2086
RUN --mount=type=secret,id=hf_token,env=HF_TOKEN \
    --mount=type=cache,target=/cache \
    --mount=from=model,target=/model \
    soar compile "$MODEL" --output /artifact --target "$TARGET" $FLAGS

# The second stage, and the default target. Arguments to docker run are further flags.
FROM runtime AS serve
COPY --from=compile /artifact /artifact
EXPOSE 8000
HEALTHCHECK --start-period=5m --timeout=5s \
    CMD ["python", "-c", "import urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:8000/health')"]
ENTRYPOINT ["tini", "--", "soar", "serve", "/artifact", "--host", "0.0.0.0"]
