"""Check the seeded models of tests/models against transformers and llama.cpp's converter, and record what CI needs.

    python -m scripts.seeded_models LLAMA_CPP_DIR --oracle PYTHON --cache DIR

Run it from the repository's root. It rewrites tests/data/seeded.json with some of transformers' float32 logits and the
converter's metadata. It exits with 1 if the reference back end's logits, from the safetensors or from the converter's
GGUF, differ by over 1e-3 of the largest, or if the tests' imitation of the converter writes other tensors.
"""

import sys
from pathlib import Path

import numpy as np

from deltaloom import LLM
from scripts.oracle import convert_to_gguf, float_logits, oracle_parser, relative_error, write_record
from tests.formats.files import read_whole_gguf
from tests.models import seeded


def main() -> None:
    parser = oracle_parser(__doc__, cache=True)
    parser.add_argument("llama_cpp", type=Path)
    args = parser.parse_args()

    record, errors = {}, []
    for model in seeded.CONFIGS:
        folder, file = seeded.write_folder(args.cache / model, model), args.cache / f"{model}.gguf"
        (expected,) = float_logits(args.oracle, args.cache, folder, np.array([seeded.TOKENS], np.int32))
        convert_to_gguf(args.oracle, args.llama_cpp, folder, file)
        metadata, tensors = read_whole_gguf(file)
        largest = float(np.abs(expected).max())
        record[model] = {
            "metadata": {key: value for key, value in metadata.items() if key.startswith(("qwen", "general.arch"))},
            "largest": round(largest, 5),
            "logits": expected[seeded.KEPT].astype(float).round(5).tolist(),
        }
        write_record(seeded.RECORD, record)

        imitated = seeded.gguf_tensors(model)
        for name in imitated.keys() | tensors.keys():
            np.testing.assert_allclose(imitated[name], tensors[name][0], rtol=1e-6, err_msg=name, strict=True)
        for path in folder, file:
            with LLM(path, device="reference", slots=1, context=64) as llm:
                errors.append(relative_error(llm.logits(seeded.TOKENS), expected))
            print(f"{path.name}: error {errors[-1]:.1e} of {largest:.1f}")
    sys.exit(not all(error <= 1e-3 for error in errors))


if __name__ == "__main__":
    main()
