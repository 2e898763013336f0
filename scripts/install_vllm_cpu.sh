#!/usr/bin/env bash
# Install real vLLM for an x86-64 CPU, for tests, from its official files: the wheel's Python plus the sdist's CPU kernels.
# Usage: install_vllm_cpu.sh VENV [CACHE_DIR]    Needs Python 3.11, g++ >= 12, make. A kept CACHE_DIR skips the compile.
set -euo pipefail
V=0.32.0 TORCH=2.13.0 VISION=0.28.0  # the newest vLLM that pins this torch; from 0.34 on, x86 needs triton-cpu (GitHub only)
VENV=$(realpath -m "$1") CACHE=$(realpath -m "${2:-$1/vllm-cache}")/vllm-$V-torch-$TORCH
PY=$VENV/bin/python
[ -x "$PY" ] || python3 -m venv "$VENV"
pip() { "$PY" -m pip -q "$@"; }
pip install --no-compile "torch==$TORCH"
mkdir -p "$CACHE"

if [ ! -f "$CACHE/_C.abi3.so" ]; then (
  WORK=$(mktemp -d "$CACHE/build.XXXX"); trap 'rm -rf "$WORK"' EXIT; cd "$WORK"
  pip install setuptools==78.1.1 setuptools-scm setuptools-rust wheel  # pip download reads the sdist's metadata
  VLLM_TARGET_DEVICE=empty VLLM_VERSION_OVERRIDE=$V pip download --no-deps --no-build-isolation --no-binary vllm "vllm==$V"
  tar xzf "vllm-$V.tar.gz" --strip-components=1 "vllm-$V"/{csrc,cmake,requirements}
  cp requirements/common.txt "$CACHE/"
  # Leave oneDNN out (vLLM includes its private headers, from GitHub); vLLM then falls back to F.linear.
  sed -i '/Helper function to release oneDNN handlers/i #endif\n#if 0' csrc/cpu/torch_bindings.cpp
  (cd csrc/cpu && "$PY" generate_cpu_attn_dispatch.py >/dev/null)
  T=$("$PY" -c "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])")
  F="-std=gnu++20 -O2 -DNDEBUG -w -fPIC -fopenmp -mavx2 -mf16c -DVLLM_CPU_EXTENSION -DVLLM_NUMA_DISABLED -DPy_LIMITED_API=3 -Icsrc"
  F+=" -isystem $T/include -isystem $T/include/torch/csrc/api/include"
  F+=" -isystem $("$PY" -c "import sysconfig; print(sysconfig.get_path('include'))")"
  OBJ=$(sed -n '/set(VLLM_EXT_SRC_AVX2/,/)/p' cmake/cpu_extension.cmake | grep -o 'csrc/[^"]*' | grep -v dnnl | sed 's/cpp$/o/')
  echo '#include <torch/all.h>' > pch.h && g++ $F -x c++-header pch.h
  make -s -j"$(nproc)" CXXFLAGS="$F -include pch.h" $OBJ
  g++ -shared -s $OBJ -o _C.abi3.so -L"$T/lib" -ltorch -ltorch_cpu -lc10 -lgomp
  mv _C.abi3.so "$CACHE/"
) fi
echo "kernels ready after $SECONDS s"

pip install --no-compile -r "$CACHE/common.txt" numba==0.65.0 "torch==$TORCH"
pip install --no-compile --no-deps --force-reinstall "vllm==$V"
S=$("$PY" -c "import sysconfig; print(sysconfig.get_path('platlib'))")/vllm
cp "$CACHE/_C.abi3.so" "$S/"
for n in AVX2 AVX512; do ln -sf _C.abi3.so "$S/_C_$n.abi3.so"; done  # vLLM picks the name by CPU
# 0.32.0's no-Triton fallback has a stale signature. This makes the file identical to 0.33.0's.
sed -i '12,38{/^    block_size: int,/d;/BLOCKS_PER_KV_BLOCK/d;s/KV_CACHE_BLOCK_SIZE: int | None = None/KV_CACHE_BLOCK_SIZE: int/;s/^        block_size,/        KV_CACHE_BLOCK_SIZE,/}' "$S/utils/cpu_triton_utils.py"
# Multimodal models import torchvision. PyPI's build cannot load its kernels beside a CPU torch, and they need none.
pip install --no-compile --no-deps "torchvision==$VISION"
: > "$S/../torchvision/_meta_registrations.py"
# On Intel AMX hosts vLLM would call bf16 kernels that the AVX2 build lacks.
if grep -qw amx_tile /proc/cpuinfo; then
  sed -i 's/torch.cpu._is_amx_tile_supported()/False/' "$S/model_executor/layers/utils.py" "$S/v1/attention/backends/cpu_attn.py"
fi
VLLM_TARGET_DEVICE=cpu VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 VLLM_HOST_IP=127.0.0.1 "$PY" -c \
  "import torch, vllm._custom_ops; assert hasattr(torch.ops._C, 'init_cpu_memory_env')"
echo "vLLM $V for CPU ready after $SECONDS s"
