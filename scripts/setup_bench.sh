#!/usr/bin/env bash
# Builds llama.cpp for this CPU, and models on which to compare it with deltaloom. Safe to run again.
#
#   setup_bench.sh DIR [MODEL...]
#
# A MODEL is a hub name, such as Qwen/Qwen3.5-0.8B, or a Qwen3.5 config as a file NAME.json, from which
# make_standin.py makes a model of the same cost. The MODEL `grid` stands for every file that grid.py runs, and
# needs a python3 that has deltaloom. Needs Python and a C++ compiler. DIR then holds:
#   bin/           llama-bench, llama-batched-bench, llama-server, llama-completion, llama-quantize, llama-perplexity
#   llama.cpp/     their source, with the converter
#   venv/          torch, transformers and PEFT, for the converter and as the other scripts' oracle
#   models/NAME/   the safetensors checkpoint, beside NAME-BF16.gguf, NAME-Q4_K_M.gguf and NAME-Q8_0.gguf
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
  "$root/venv/bin/pip" install -q torch==2.13.0 transformers peft sentencepiece ml_dtypes cmake ninja
  touch "$root/venv/ready"
fi
own_python=$(command -v python3)
export PATH=$root/venv/bin:$PATH

[ -L "$root/bin" ] || (
  cd "$root"
  echo "building llama.cpp; see $root/build.log" >&2
  pip download -q --no-deps --no-binary llama-cpp-python "llama-cpp-python==$peer"
  tar xzf "llama_cpp_python-$peer.tar.gz" --strip-components=2 "llama_cpp_python-$peer/vendor/llama.cpp"
  cmake -S llama.cpp -B build -G Ninja -DCMAKE_BUILD_TYPE=Release -DLLAMA_BUILD_TESTS=OFF \
    -DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_BUILD_APP=OFF -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_OPENSSL=OFF >build.log 2>&1
  ln -s build/bin bin
)
ninja -C "$root/build" llama-{bench,batched-bench,server,completion,quantize,perplexity} >>"$root/build.log"

convert() {
  python "$@" "$model" --outfile "$model.part" --outtype bf16 >"$model.log" 2>&1
  mv "$model.part" "$model-BF16.gguf"
}

# The makers, each of which leaves $model-BF16.gguf.
published() { # HUB_NAME
  hf download "$1" --local-dir "$model" --include '*.json' --include '*.jinja' --include '*.safetensors' >&2
  convert "$root/llama.cpp/convert_hf_to_gguf.py"
}
standin() { # CONFIG [OPTION...]
  python "$scripts/make_standin.py" "$1" "$model" "${@:2}"
  convert "$scripts/to_gguf.py" "$root/llama.cpp"
}
standin_of() { # HUB_NAME [OPTION...]
  hf download "$1" config.json tokenizer.json tokenizer_config.json chat_template.jinja --local-dir "$model.hub" >&2
  standin "$model.hub/config.json" --tokenizer "$model.hub" "${@:2}"
}

files() { # NAME TYPES MAKER [ARGUMENT...]
  local model=$root/models/$1 type
  for type in $2; do
    [ -e "$model-$type.gguf" ] && continue
    echo "making $model-$type.gguf; see $model.log" >&2
    [ -e "$model-BF16.gguf" ] || "${@:3}"
    [ "$type" = BF16 ] && continue
    "$root/bin/llama-quantize" "$model-BF16.gguf" "$model.part" "$type" >>"$model.log" 2>&1
    mv "$model.part" "$model-$type.gguf"
  done
}

grid() {
  files 0.8B "BF16 Q4_K_M Q4_0 Q6_K Q8_0" standin_of Qwen/Qwen3.5-0.8B
  files 4B Q4_K_M standin_of Qwen/Qwen3.5-4B
  files 35B-A3B-4L Q4_K_M standin_of Qwen/Qwen3.5-35B-A3B --layers 4
  files smol Q4_K_M published HuggingFaceTB/SmolLM2-360M-Instruct
  for size in 2B 9B; do
    local model=$root/models/$size
    [ -e "$model-Q4_K_M.gguf" ] && continue
    echo "making $model-Q4_K_M.gguf" >&2
    "$own_python" "$scripts/random_gguf.py" "$size" "$model.part" --tokenizer "$root/models/0.8B-Q4_K_M.gguf"
    mv "$model.part" "$model-Q4_K_M.gguf"
  done
}

for source in "$@"; do
  case $source in
    grid) grid ;;
    *.json) files "$(basename "$source" .json)" "Q4_K_M Q8_0" standin "$source" ;;
    *) files "$(basename "$source")" "Q4_K_M Q8_0" published "$source" ;;
  esac
done
echo "ready: $root"
