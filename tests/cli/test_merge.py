import json
import subprocess
import sys

from tests.formats.adapters import write_peft


def merge(*arguments):
    command = [sys.executable, "-m", "deltaloom", "merge", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_merge_reports_what_it_wrote_and_does_not_write_it_twice(tiny_folder, tmp_path):
    arguments = tiny_folder, write_peft(tmp_path / "lora", "tiny-hybrid"), "--out", (out := tmp_path / "out")
    report = json.loads(merge(*arguments, "--json").stdout)
    assert report == {"out": str(out), "matrices": 31, "size_bytes": sum(path.stat().st_size for path in out.iterdir())}
    again = merge(*arguments)
    assert (again.returncode, again.stdout, again.stderr.count("\n")) == (1, "", 1)
    assert "--overwrite" in again.stderr
    assert "31 matrices" in merge(*arguments, "--overwrite", "--float32").stdout
    assert (out / "model.safetensors").stat().st_size > 1.5 * report["size_bytes"]
