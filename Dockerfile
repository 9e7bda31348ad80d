# One image for Ray's head and both kinds of worker. The CUDA libraries come with torch's wheels.
FROM python:3.12-slim-bookworm

# Triton compiles at run time, KubeRay's probes use wget, and the pods' drain uses pgrep.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends bubblewrap g++ libnuma1 procps wget \
    && rm -rf /var/lib/apt/lists/*

COPY requirements/vllm.txt /opt/baton/requirements.txt
RUN pip install --no-cache-dir --requirement /opt/baton/requirements.txt
COPY pyproject.toml README.md /opt/baton/
COPY deployments /opt/baton/deployments
COPY serve_app /opt/baton/serve_app
RUN pip install --no-cache-dir --no-deps /opt/baton

RUN useradd --create-home --uid 1000 baton
USER 1000
WORKDIR /home/baton
# With this file, Ray's head does not probe cloud providers' metadata addresses.
RUN echo '{}' > ray_bootstrap_config.yaml
ENV RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9
EXPOSE 8000
CMD ["baton", "--help"]
