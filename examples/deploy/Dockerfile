# In the root of the repository:
#   docker build --file examples/deploy/Dockerfile --tag thinwire .
# docs/how-to/services.md has the command that runs it. The image holds no secret and no data.
FROM python:3.12-slim

# The compiler builds the C kernels now, and Triton needs it on the GPU's first step.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

# torch is most of the download, so it has a layer that a change to thinwire does not rebuild.
RUN pip install --no-cache-dir torch
COPY . /opt/thinwire
RUN pip install --no-cache-dir "/opt/thinwire[hf]"

# Checkpoints, caches and the last list of members all go into this volume.
RUN useradd --uid 1000 --create-home --home-dir /var/lib/thinwire thinwire
USER thinwire
WORKDIR /var/lib/thinwire
VOLUME /var/lib/thinwire

# No shell stands in between, so `docker stop` reaches the launcher, which has the workers save.
STOPSIGNAL SIGTERM
ENTRYPOINT ["thinwire"]
CMD ["info"]
