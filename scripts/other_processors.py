"""Runs the CPU kernels' tests for an instruction set that is not this machine's best. Further arguments go to pytest.

python scripts/other_processors.py avx-vnni       # On a processor that has both it and AVX-512, such as Zen 5.
python scripts/other_processors.py neon FOLDER    # Under emulation. Needs Debian's qemu-user, and apt.

FOLDER gets an arm64 Python and the wheels that it needs, and nothing else is installed. Kernels are compiled natively
for the processor that the emulated process finds, so that it only links them. Emulation on x86 keeps x86's order of
loads and stores, so it cannot find a missing barrier.
"""

import os
import pickle
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import llvmlite.binding as llvm
import pytest

from deltaloom.backends.cpu import library
from deltaloom.backends.cpu.isa import host_isa
from deltaloom.backends.program import silent
from deltaloom.formats.dtypes import WEIGHT_TYPES

PROCESSOR = "neoverse-n1"  # Graviton 2's. Raspberry Pi 5's has the same instructions.
BINARY_WHEELS = "numpy", "llvmlite", "psutil", "tokenizers", "safetensors", "wgpu", "cffi"  # Pure Python is shared.
PYTHON = "python{}.{}".format(*sys.version_info)
TESTS = [
    *(f"tests/backends/cpu/test_{name}.py" for name in ("splitting", "team", "types")),
    *(f"tests/backends/test_{name}.py" for name in ("kernels", "accuracy", "experts", "sampling", "adapters")),
    "tests/backends/test_invariance.py",
]
HOST_ONLY = "not (vulkan or cpu-plain or emulated or avx2 or [reference or own_in_every_type or published)"
FEW_MODELS = "not test_invariance or k-quant-moe and (whole_model or other_sequences)"  # Emulated floats are slow.
ASK = "import pickle, sys; from deltaloom.backends.cpu.isa import host_isa; pickle.dump(host_isa(), sys.stdout.buffer)"


def avx_vnni(*arguments: str) -> int:
    features = llvm.get_host_cpu_features()
    features.update({name: False for name in features if name.startswith(("avx512", "avx10"))})
    llvm.get_host_cpu_features = lambda: features
    if (host_isa().dot, host_isa().lanes) != ("vnni", 8):
        sys.exit("this processor has no AVX-VNNI")
    library.prepare(host_isa(), WEIGHT_TYPES, os.cpu_count() or 1, silent)
    return pytest.main([*TESTS, "-k", HOST_ONLY, *arguments])


def neon(folder: str, *arguments: str) -> int:
    root, wheels = Path(folder, "root").resolve(), Path(folder, "site").resolve()
    if not wheels.exists():
        _unpack_python(root.with_name("apt"), root)
        platforms = [f"--platform=manylinux_2_{minor}_aarch64" for minor in (17, 27, 28)]
        pins = [f"{name}=={version(name)}" for name in BINARY_WHEELS]
        pip = sys.executable, "-m", "pip", "install", "--no-deps", "--only-binary=:all:"
        subprocess.run([*pip, f"--target={wheels}", *platforms, *pins], check=True)
    python = ["qemu-aarch64", "-cpu", PROCESSOR, "-L", root, root / "usr/bin" / PYTHON]
    packages = [entry for entry in sys.path if not entry.startswith(sys.base_prefix) or "-packages" in entry]
    settings = {"PYTHONPATH": os.pathsep.join([str(wheels), *packages]), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    isa = pickle.loads(subprocess.check_output([*python, "-c", ASK], env=os.environ | settings))
    if isa.dot != "sdot":
        sys.exit(f"the emulated processor was taken for {isa}")
    library.prepare(isa, WEIGHT_TYPES, os.cpu_count() or 1, silent)
    command = [*python, "-m", "pytest", "-p", "xdist.plugin", *TESTS, "-k", f"{HOST_ONLY} and ({FEW_MODELS})"]
    return subprocess.run([*command, *arguments], env=os.environ | settings).returncode


def _unpack_python(state: Path, root: Path) -> None:
    """With lists of its own, so that the system's apt knows nothing of arm64."""
    for name in "lists", "archives":
        (state / name / "partial").mkdir(parents=True, exist_ok=True)
    (state / "status").touch()
    options = {"APT::Architecture": "arm64", "APT::Architectures": "arm64"}
    options |= {"Dir::State": str(state), "Dir::Cache": str(state), "Dir::State::status": str(state / "status")}
    apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in options.items())]
    subprocess.run([*apt, "update"], check=True)
    subprocess.run([*apt, "install", "--download-only", "--no-install-recommends", PYTHON, "libstdc++6"], check=True)
    for package in state.glob("archives/*.deb"):
        subprocess.run(["dpkg-deb", "--extract", package, root], check=True)


if __name__ == "__main__":
    match sys.argv[1:]:
        case "avx-vnni", *rest:
            sys.exit(avx_vnni(*rest))
        case "neon", folder, *rest:
            sys.exit(neon(folder, *rest))
    sys.exit(__doc__)
