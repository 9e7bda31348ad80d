# One image for Ray's head, the CPU workers and the GPU workers. docs/image.md explains the choices.
FROM python:3.12-slim-bookworm

# Kernels are compiled at run time, KubeRay's probes use wget, and the drain of older manifests uses pgrep.
# NCCL reaches InfiniBand through libibverbs, and some of FlashInfer's kernels link to it.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends bubblewrap g++ libibverbs-dev libnuma1 procps wget \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 baton

# The dependencies come before the source, so that an edit of Baton's code keeps these layers.
# The lock is used only as a constraint, so the development tools in it are not installed.
WORKDIR /opt/baton
COPY pyproject.toml requirements/vllm.txt ./
RUN pip install --no-cache-dir --constraint vllm.txt --target /tmp/uv uv \
    && /tmp/uv/bin/uv pip install --system --no-cache --only-binary :all: --compile-bytecode \
        --constraint vllm.txt --requirement pyproject.toml --extra vllm \
    && rm -r /tmp/uv

# DeepGEMM and FlashInfer need a CUDA toolkit to compile kernels. The lock's wheels hold one, except for the unversioned
# library names that a linker looks for and a stub of the driver's library. This step adds both. The stub is only for
# linking, so keep it off LD_LIBRARY_PATH.
ENV CUDA_HOME=/usr/local/cuda
RUN packages=$(python -c 'import sysconfig; print(sysconfig.get_path("platlib"))') \
    && ln -s "$packages/nvidia/cu13" "$CUDA_HOME" \
    && cd "$CUDA_HOME" \
    && ln -s "$packages/triton/backends/nvidia/bin/cuobjdump" bin/ \
    && ln -s lib lib64 \
    && for library in lib/*.so.*; do ln -sf "${library#lib/}" "${library%.so.*}.so"; done \
    && mkdir lib/stubs \
    && grep -owE 'cu[A-Z]\w+' include/cuda.h | sort -u | sed 's/.*/void &(void) {}/' \
        | gcc -x c - -shared -Wl,-soname,libcuda.so.1 -o lib/stubs/libcuda.so

# FlashInfer's precompiled kernels come from its own index. It writes links beside them at run time, hence chown.
# `vllm download-kernels` wraps the same command, but does not start without a GPU.
ARG DOWNLOAD_KERNELS=true
RUN case "$DOWNLOAD_KERNELS" in \
        true) PIP_NO_CACHE_DIR=1 flashinfer download-kernels \
            && chown --recursive baton "$(python -c 'import flashinfer_cubin; print(flashinfer_cubin.get_cubin_dir())')" ;; \
        false) ;; \
        *) echo "DOWNLOAD_KERNELS must be true or false, not '$DOWNLOAD_KERNELS'." >&2; exit 1 ;; \
    esac

COPY README.md ./
COPY deployments deployments
COPY serve_app serve_app
RUN pip install --no-cache-dir --no-deps .

# GKE mounts the driver in /usr/local/nvidia without configuring the loader. KubeRay starts a login shell, which resets
# PATH, so a profile script sets it again.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/cuda/bin:/usr/local/nvidia/bin
RUN echo "PATH=$PATH" > /etc/profile.d/baton.sh

USER 1000
WORKDIR /home/baton
ENV HOME=/home/baton
# With this file, Ray's head does not probe cloud providers' metadata addresses.
RUN echo '{}' > ray_bootstrap_config.yaml
ENV RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9 \
    VLLM_NO_USAGE_STATS=1 HF_HUB_DISABLE_TELEMETRY=1

# Without a working compiler vLLM only warns, and serves with slower kernels. Here the build fails instead.
RUN printf '#include <cuda.h>\n__global__ void kernel() {}\nint start() { return cuInit(0); }\n' > /tmp/check.cu \
    && nvcc -arch=sm_90a -shared -Xcompiler -fPIC -cudart shared -lcuda /tmp/check.cu -o /tmp/check.so \
    && rm /tmp/check.cu /tmp/check.so \
    && python -c 'from vllm.utils import deep_gemm, flashinfer; assert deep_gemm.has_deep_gemm() and flashinfer.has_flashinfer()'

EXPOSE 8000
CMD ["baton", "--help"]
