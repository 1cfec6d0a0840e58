# From the checkout's root: docker build -f jobs/Dockerfile -t ray-smooth:latest .
FROM vllm/vllm-openai:v0.36.0

# That image has no Ray, and only python3. KubeRay's probes call wget.
RUN apt-get update && apt-get install -y --no-install-recommends wget && rm -rf /var/lib/apt/lists/* \
    && ln -sf "$(command -v python3)" /usr/local/bin/python
COPY . /tmp/ray-smooth
RUN python3 -m pip install --no-cache-dir "ray[default]==2.61.0" "/tmp/ray-smooth[datasets]" \
    && rm -rf /tmp/ray-smooth

# Its own entry point starts vLLM's server.
ENTRYPOINT []
