# SOAR as a custom backend of GPUStack. UNTESTED in GPUStack itself: see docs/guides/deployment.md.
backend_name: soar-custom
description: Compiles a model to fused GPU kernels as it starts, and serves the OpenAI API.
# Without this, GPUStack counts a custom backend as ready while it is still compiling.
health_check_path: /health
default_run_command: soar serve {{model_path}} --host {{worker_ip}} --port {{port}} --served-model-name {{model_name}}
default_version: 0.1.0
version_configs:
  0.1.0:
    # The full image, since GPUStack passes a checkpoint. Build it on each worker, or name a registry of your own.
    image_name: localhost/soar:full
    custom_framework: cuda
