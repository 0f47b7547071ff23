# The build arguments are described in docs/deploy.md.
ARG BASE_IMAGE=docker.io/library/python:3.11-slim-bookworm


FROM ${BASE_IMAGE} AS wheel
RUN apt-get update && apt-get install --yes --no-install-recommends g++
WORKDIR /source
COPY . .
RUN python3 -m venv /opt/build && /opt/build/bin/pip wheel --no-deps --wheel-dir /wheel .


FROM ${BASE_IMAGE}
# A Space runs as uid 1000, and torch needs that uid to have a name.
RUN useradd --create-home --uid 1000 app && python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH

# PyPI's torch is the CUDA build, which is several GB larger.
ARG LFM2_BACKEND=
ARG TORCH_INDEX=
RUN --mount=type=bind,source=requirements.txt,target=/tmp/requirements.txt \
    if [ "$LFM2_BACKEND" = cuda ]; then index=https://pypi.org/simple; else index=https://download.pytorch.org/whl/cpu; fi \
    && pip install --no-cache-dir --no-deps --index-url "${TORCH_INDEX:-$index}" "$(grep '^torch==' /tmp/requirements.txt)" \
    && pip install --no-cache-dir --requirement /tmp/requirements.txt \
    && python -c "import torch; assert bool(torch.version.cuda) == ('$LFM2_BACKEND' == 'cuda'), 'TORCH_INDEX has the wrong build for ${LFM2_BACKEND:-int8}'"

# The package installs without its kernels if they fail to compile. An image must not.
RUN --mount=type=bind,from=wheel,source=/wheel,target=/tmp/wheel \
    pip install --no-cache-dir --no-deps /tmp/wheel/*.whl \
    && python -c "import lfm2_diffusion.backends.int8._native"

USER 1000
WORKDIR /home/app
ARG LFM2_MODEL=
# torch's run-time GPU kernels would need a compiler.
ENV HOME=/home/app LFM2_MODEL=$LFM2_MODEL LFM2_BACKEND=$LFM2_BACKEND LFM2_HOST=0.0.0.0 TORCH_DISABLE_NATIVE_JIT=1

# The folder is made either way, so that a volume mounted on it belongs to this user.
ARG PREPARE=1
RUN --mount=type=secret,id=HF_TOKEN,mode=0444 \
    mkdir -p .cache \
    && if [ "$PREPARE" != 0 ]; then HF_TOKEN_PATH=/run/secrets/HF_TOKEN lfm2-diffusion prepare; fi

EXPOSE 7860
HEALTHCHECK --interval=15s --timeout=5s --start-period=10m \
    CMD python -I -c "import http.client as h; c = h.HTTPConnection('127.0.0.1', ${PORT:-7860}); c.request('GET', '/health'); exit(c.getresponse().status != 200)"
ENTRYPOINT ["lfm2-diffusion"]
CMD ["serve"]
