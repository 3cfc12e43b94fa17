# From the repository's root:
#   docker build -f docker/Dockerfile --build-arg FINN_IMAGE=xilinx/finn:TAG -t finn-qonnx-ext .
ARG FINN_IMAGE
FROM ${FINN_IMAGE}

# FINN's image may end on a placeholder user; run-docker.sh passes the real one. Its entrypoint is inherited.
USER root
COPY pyproject.toml README.md /opt/qonnx_ext/
COPY qonnx_ext /opt/qonnx_ext/qonnx_ext
COPY docker/install.sh /opt/qonnx_ext/docker/
RUN sh /opt/qonnx_ext/docker/install.sh --no-cache-dir
