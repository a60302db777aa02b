# Build from the repository's root: docker build -f infra/Dockerfile -t edgeproof .
FROM python:3.11-slim-trixie

# ONNX artifacts are checked in Node.js and in a browser. llama.cpp is compiled for the CPU that
# builds the image.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends chromium g++ nodejs npm \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml setup.py README.md LICENSE /source/
COPY infra/llama /source/infra/llama
COPY edgeproof /source/edgeproof
COPY flows /source/flows
COPY tasks /source/tasks
COPY configs /source/configs
RUN pip install --no-cache-dir "/source[all]" psycopg2-binary && rm -rf /source

RUN useradd --create-home --uid 1000 edgeproof && install -d -o edgeproof /workspace
USER edgeproof
WORKDIR /workspace
ENV EDGEPROOF_HOME=/workspace \
    HF_HOME=/workspace/huggingface \
    DO_NOT_TRACK=true \
    PREFECT_SERVER_ANALYTICS_ENABLED=false

CMD ["prefect", "worker", "start", "--pool", "edgeproof", "--type", "process"]
