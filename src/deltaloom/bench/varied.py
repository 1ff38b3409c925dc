"""Much text of several kinds, from what every installation has."""

import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

from deltaloom.bench.rig import Rig


def varied_text(rig: Rig, nbytes: int) -> str:
    """A third each of English prose, Python code, and random tokens, which are of all scripts and seldom repeat."""
    sources = Path(sysconfig.get_path("stdlib")).glob("*.py")
    kinds = (
        list(topics.values()),
        [source.read_text("utf-8") for source in sources],
        [rig.tokenizer.decode([token]) for token in rig.fresh_tokens(nbytes // 8)],
    )
    return "".join(_shuffled(rig, pieces, nbytes // len(kinds)) for pieces in kinds)


def _shuffled(rig: Rig, pieces: list[str], nbytes: int) -> str:
    text = b""
    while len(text) < nbytes:
        text += "".join(rig.random.sample(pieces, len(pieces))).encode()
    return text[:nbytes].decode(errors="ignore")
