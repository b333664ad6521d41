# From the repository's root: docker build -f deploy/Dockerfile -t nybble .
# This file has not been built.

FROM nvidia/cuda:13.0.1-devel-ubuntu24.04 AS build
RUN apt-get update && apt-get install --yes --no-install-recommends g++ python3-dev python3-venv
COPY . /source
RUN python3 -m venv /opt/nybble \
    && /opt/nybble/bin/pip install --no-cache-dir '/source[distributed]' 'vllm-router==0.2.0'

# nybble needs only the host's driver, which the NVIDIA container runtime mounts.
FROM ubuntu:24.04
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates libgomp1 python3 \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/nybble /opt/nybble
ENV PATH=/opt/nybble/bin:$PATH NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000
EXPOSE 8000
ENTRYPOINT ["nybble"]
