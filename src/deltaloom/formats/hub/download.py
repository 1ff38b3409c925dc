"""Downloads a model into the hub's cache."""

import logging
from pathlib import Path

from deltaloom.errors import ModelError
from deltaloom.formats.gguf.model import read_network
from deltaloom.formats.gguf.parts import part_names, read_parts
from deltaloom.formats.gguf.sidecar import choose_sidecar
from deltaloom.formats.hf.config import load_config, read_config
from deltaloom.formats.hf.safetensors import INDEX_FILE, SINGLE_FILE, shard_names
from deltaloom.formats.hub.cache import record_main
from deltaloom.formats.hub.names import choose_model
from deltaloom.formats.hub.repository import Repository, explained

# In the order of fetching. `find_cached` looks for the tokenizer and the weights, so a folder with those is complete.
_FOLDER_FILES = (
    INDEX_FILE,
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "tokenizer.json",
    SINGLE_FILE,
)


def download(repo: str, tag: str | None) -> Path:
    """The repository's safetensors folder or, with a tag or without those, one of its GGUF files."""
    with explained(repo, tag):
        repository = Repository.ask(repo)
        name = choose_model(repo, tag, repository.files)
        model = _download_gguf(repository, name) if name else _download_folder(repository)
        record_main(repo, repository.commit)
    return model


def _download_folder(repository: Repository) -> Path:
    config = repository.download("config.json")
    read_config(load_config(config))  # Refuses a model that cannot run before its weights are fetched.
    if "tokenizer.json" not in repository.files:
        raise ModelError(f"{repository.name} has no tokenizer.json")
    for name in filter(repository.files.__contains__, _FOLDER_FILES):
        repository.download(name)
    for name in shard_names(config.parent):
        repository.download(name)
    return config.parent


def _download_gguf(repository: Repository, name: str) -> Path:
    model, *_ = map(repository.download, part_names(name))
    if (sidecar := choose_sidecar(name, repository.files)) and not read_network(read_parts(model))[0].mtp:
        try:
            with explained(repository.name, sidecar):
                for part in part_names(sidecar):
                    repository.download(part)
        except ModelError as error:
            logging.getLogger(__name__).warning(
                "the model runs without its MTP head until `hf download %s %s` fetches it: %s",
                repository.name,
                sidecar,
                error.__cause__ or error,
            )
    return model
