# Build from the top of the repository: docker build -f docker/Dockerfile -t dolfinx-nn .
ARG BASE=debian:bookworm-slim
FROM ${BASE}

# Debian removes old versions from its archive, so pinning them would break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates make python3 python3-pip \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 fenics

USER 1000
ENV HOME=/home/fenics
COPY --chown=1000:1000 . /home/fenics/dolfinx_nn
WORKDIR /home/fenics/dolfinx_nn
RUN make env \
    && .env/bin/python -m pip install --no-cache-dir --editable ".[results]" \
    && .micromamba/bin/micromamba clean --all --yes \
    && rm -rf "$HOME/.cache"

ENTRYPOINT ["/home/fenics/dolfinx_nn/.micromamba/bin/micromamba", "run", "--prefix", "/home/fenics/dolfinx_nn/.env"]
CMD ["mpiexec", "-n", "2", "python", "demos/demo_lshape.py"]
