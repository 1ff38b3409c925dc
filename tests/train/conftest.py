import json
from datetime import datetime

import pytest

from deltaloom.train.corpus import read_corpus
from deltaloom.train.encoding import SampleEncoder


@pytest.fixture
def data_file(tmp_path):
    """Writes records as JSON Lines, or bytes as they are."""

    def write(records, name="data.jsonl"):
        lines = records if isinstance(records, bytes) else "".join(json.dumps(each) + "\n" for each in records).encode()
        (tmp_path / name).write_bytes(lines)
        return tmp_path / name

    return write


@pytest.fixture
def corpus_of(data_file, tiny_checkpoint):
    def read(records, template=tiny_checkpoint.chat_template, context=4096, cut=False, **options):
        encoder = SampleEncoder(tiny_checkpoint, template, context, datetime(2020, 2, 3), cut=cut)
        return read_corpus(data_file(records), encoder, **options)

    return read
