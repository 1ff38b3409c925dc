import json

from tests.cli.command import output, refusal
from tests.formats.adapters import write_peft


def test_merge_reports_what_it_wrote_and_does_not_write_it_twice(tiny_folder, tmp_path):
    merge = "merge", tiny_folder, write_peft(tmp_path / "lora", "tiny-hybrid"), "--out", (out := tmp_path / "out")
    report = json.loads(output(*merge, "--json"))
    assert report == {"out": str(out), "matrices": 31, "size_bytes": sum(path.stat().st_size for path in out.iterdir())}
    assert "--overwrite" in refusal(*merge)
    assert "31 matrices" in output(*merge, "--overwrite", "--float32")
    assert (out / "model.safetensors").stat().st_size > 1.5 * report["size_bytes"]
