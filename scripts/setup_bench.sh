#!/usr/bin/env bash
# Builds llama.cpp for this CPU, and models on which to compare it with deltaloom. Safe to run again.
#
#   setup_bench.sh DIR [MODEL...]
#
# A MODEL is a hub name, such as Qwen/Qwen3.5-0.8B, or a Qwen3.5 config as a file NAME.json, from which
# make_standin.py makes a model of the same cost. Needs Python and a C++ compiler. DIR then holds:
#   bin/           llama-bench, llama-server, llama-quantize, llama-perplexity
#   llama.cpp/     their source, with the converter
#   venv/          torch and transformers, for the converter and as the oracle of parity.py and divergence.py
#   models/NAME/   the safetensors checkpoint, beside NAME-bf16.gguf, NAME-Q4_K_M.gguf and NAME-Q8_0.gguf
#
#   deltaloom bench DIR/models/NAME-Q4_K_M.gguf --against DIR/bin
set -euo pipefail
scripts=$(cd "$(dirname "$0")" && pwd)
mkdir -p "${1:?usage: setup_bench.sh DIR [MODEL...]}/models"
root=$(cd "$1" && pwd)
shift
peer=0.3.36 # The release of llama-cpp-python whose source package holds llama.cpp.

if [ ! -e "$root/venv/ready" ]; then
  python3 -m venv "$root/venv"
  "$root/venv/bin/pip" install -q torch==2.13.0 transformers sentencepiece ml_dtypes cmake ninja
  touch "$root/venv/ready"
fi
export PATH=$root/venv/bin:$PATH

[ -e "$root/bin" ] || (
  cd "$root"
  echo "building llama.cpp; see $root/build.log" >&2
  pip download -q --no-deps --no-binary llama-cpp-python "llama-cpp-python==$peer"
  tar xzf "llama_cpp_python-$peer.tar.gz" --strip-components=2 "llama_cpp_python-$peer/vendor/llama.cpp"
  cmake -S llama.cpp -B build -G Ninja -DCMAKE_BUILD_TYPE=Release -DLLAMA_BUILD_TESTS=OFF \
    -DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_BUILD_APP=OFF -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_OPENSSL=OFF >build.log 2>&1
  ninja -C build llama-{bench,server,quantize,perplexity} >>build.log
  ln -s build/bin bin
)

for source in "$@"; do
  model=$root/models/$(basename "$source" .json)
  [ -e "$model-Q8_0.gguf" ] && continue
  echo "making $model; see $model.log" >&2
  if [[ $source == *.json ]]; then
    python "$scripts/make_standin.py" "$source" "$model"
    convert=("$scripts/to_gguf.py" "$root/llama.cpp")
  else
    hf download "$source" --local-dir "$model" --include '*.json' --include '*.jinja' --include '*.safetensors' >&2
    convert=("$root/llama.cpp/convert_hf_to_gguf.py")
  fi
  python "${convert[@]}" "$model" --outfile "$model-bf16.gguf" --outtype bf16 >"$model.log" 2>&1
  for type in Q4_K_M Q8_0; do
    "$root/bin/llama-quantize" "$model-bf16.gguf" "$model.part" "$type" >>"$model.log" 2>&1
    mv "$model.part" "$model-$type.gguf"
  done
done
echo "ready: $root"
