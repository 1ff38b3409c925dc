"""Runs the CPU kernels' tests for an instruction set that is not this machine's best. Further arguments go to pytest.

python scripts/other_processors.py avx-vnni       # On a processor that has both it and AVX-512, such as Zen 5.
python scripts/other_processors.py neon FOLDER    # Under emulation. Needs Debian's qemu-user, and apt.

FOLDER gets an arm64 Python and the wheels that it needs, and nothing else is installed. The emulated process only
links kernels: native children compile them for it. Emulation on x86 keeps x86's order of loads and stores, so it
cannot find a missing barrier.
"""

import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import llvmlite.binding as llvm
import pytest

from deltaloom.backends.cpu import library, workshop
from deltaloom.backends.cpu.isa import host_isa
from deltaloom.formats.dtypes import WEIGHT_TYPES
from deltaloom.progress import silent

PROCESSOR = "neoverse-n1"  # Graviton 2's. Raspberry Pi 5's has the same instructions.
BINARY_WHEELS = "numpy", "llvmlite", "psutil", "tokenizers", "safetensors", "wgpu", "cffi"  # Pure Python is shared.
PYTHON = "python{}.{}".format(*sys.version_info)
MODULES = "kernels", "accuracy", "experts", "sampling", "adapters", "invariance", "backward"
TESTS = [
    *(f"tests/backends/cpu/test_{name}.py" for name in ("splitting", "team", "types")),
    *(f"tests/backends/test_{name}.py" for name in MODULES),
]
HOST_ONLY = "not (vulkan or cpu-plain or emulated or avx2 or [reference or own_in_every_type or published)"
# Emulated floats are slow.
FEWER = "(not test_invariance or k-quant-moe and whole_model) and (not test_backward or cpu_matches)"


def avx_vnni(*arguments: str) -> int:
    features = llvm.get_host_cpu_features()
    features.update({name: False for name in features if name.startswith(("avx512", "avx10"))})
    llvm.get_host_cpu_features = lambda: features
    return _test("vnni", 8, "-k", HOST_ONLY, *arguments)


def neon(folder: str, *arguments: str) -> int:
    root, wheels = Path(folder, "root").resolve(), Path(folder, "site").resolve()
    if not wheels.exists():
        _unpack_python(root.with_name("apt"), root)
        platforms = [f"--platform=manylinux_2_{minor}_aarch64" for minor in (17, 27, 28)]
        pins = [f"{name}=={version(name)}" for name in BINARY_WHEELS]
        pip = sys.executable, "-m", "pip", "install", "--no-deps", "--only-binary=:all:"
        subprocess.run([*pip, f"--target={wheels}", *platforms, *pins], check=True)
    packages = os.pathsep.join(path for path in sys.path if not path.startswith(sys.base_prefix) or "-packages" in path)
    settings = {"PYTHONPATH": f"{wheels}{os.pathsep}{packages}", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    python = "qemu-aarch64", "-cpu", PROCESSOR, "-L", root, root / "usr/bin" / PYTHON
    command = *python, __file__, "emulated", sys.executable, packages, *arguments
    return subprocess.run(command, env=os.environ | settings).returncode


def emulated(native_python: str, packages: str, *arguments: str) -> int:
    command, pipe = (native_python, "-P", "-m", workshop.__name__), subprocess.PIPE
    environment = os.environ | {"PYTHONPATH": packages}
    workshop._start = lambda: subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment)
    return _test("sdot", 4, "-p", "xdist.plugin", "-k", f"{HOST_ONLY} and {FEWER}", *arguments)


def _test(dot: str, lanes: int, *arguments: str) -> int:
    if (host_isa().dot, host_isa().lanes) != (dot, lanes):
        sys.exit(f"expected {dot} in {lanes} lanes, but this processor gets {host_isa()}")
    library.prepare(host_isa(), WEIGHT_TYPES, os.cpu_count() or 1, silent)
    return pytest.main([*TESTS, *arguments])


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
        case "emulated", python, packages, *rest:
            sys.exit(emulated(python, packages, *rest))
    sys.exit(__doc__)
