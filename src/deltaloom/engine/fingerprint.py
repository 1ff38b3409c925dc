"""One hash of all that decides a state's bits, so that a state is restored only where it would have been computed."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace

from deltaloom.engine.ports import state_ports
from deltaloom.formats.spec import ModelSpec
from deltaloom.formats.tensor import Tensor
from deltaloom.plan.buffers import Role
from deltaloom.plan.plan import Plan, Step

SHARE_BYTES = 32 << 20  # A thread hashes this much of a tensor alone. Changing it changes every fingerprint.
READ_BYTES = 512 << 10
MOST_THREADS = 8


def fingerprint(spec: ModelSpec, tensors: Mapping[str, Tensor], plan: Plan, numerics: str) -> str:
    """The SHA-256, in hex, of the spec, the unfused plan's weights, steps and state, and `numerics`."""

    def bindings(step: Step) -> dict[str, str]:
        return {port: name for port, name in step.bindings.items() if plan.buffers[name].role is not Role.STASH}

    ordered = sorted((name, tensors[name]) for name, buffer in plan.used.items() if buffer.role is Role.WEIGHT)
    description = {
        "spec": asdict(replace(spec, mtp=plan.conditions["mtp"])),
        "tensors": [(name, tensor.dtype.name, tensor.shape) for name, tensor in ordered],
        "ports": [port.to_json() for port in state_ports(plan)],
        "steps": [(step.kernel.name, bindings(step), {**step.params}) for step in plan.steps],
        "numerics": numerics,
    }
    return hash_tensors(description, [tensor for _, tensor in ordered])


def hash_tensors(description: object, tensors: Iterable[Tensor]) -> str:
    """The SHA-256, in hex, of a JSON value and the tensors' stored bytes."""
    digest = hashlib.sha256(json.dumps(description, sort_keys=True).encode())
    shares = [(tensor, rows) for tensor in tensors for rows in _split(tensor, range(tensor.rows), SHARE_BYTES)]
    with ThreadPoolExecutor(min(os.cpu_count() or 1, MOST_THREADS)) as pool:
        for part in pool.map(lambda share: _hash_rows(*share), shares):
            digest.update(part)
    return digest.hexdigest()


def adapted_fingerprint(fingerprint: str, adapter: str) -> str:
    """That of the states which a model computes with an adapter of this digest. An empty one is no adapter."""
    return hashlib.sha256(f"{fingerprint} {adapter}".encode()).hexdigest() if adapter else fingerprint


def _split(tensor: Tensor, rows: range, nbytes: int) -> list[range]:
    count = max(nbytes // tensor.row_bytes, 1)
    return [rows[first : first + count] for first in range(0, len(rows), count)]


def _hash_rows(tensor: Tensor, rows: range) -> bytes:
    digest = hashlib.sha256()
    for part in _split(tensor, rows, READ_BYTES):
        digest.update(tensor.read(part.start, part.stop).data)
    return digest.digest()
