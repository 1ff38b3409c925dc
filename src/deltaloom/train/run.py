"""One training run, from its options to its folder. All that can be refused is, before any weight is loaded."""

import logging
import os
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from deltaloom.errors import OptionError
from deltaloom.formats.adapter import Adapter, write_adapter
from deltaloom.formats.checkpoint import ModelFiles, open_checkpoint
from deltaloom.formats.hf.export import check_exportable, write_checkpoint
from deltaloom.formats.locate import expanded
from deltaloom.options import EngineOptions, TrainingOptions
from deltaloom.options.checks import check_options
from deltaloom.options.text import size_text
from deltaloom.plan.training import LoraShape
from deltaloom.preparer import read_template
from deltaloom.progress import Progress
from deltaloom.train.corpus import Corpus, read_corpus
from deltaloom.train.encoding import SampleEncoder
from deltaloom.train.folder import Folder
from deltaloom.train.history import History
from deltaloom.train.interrupts import deferred_interrupts
from deltaloom.train.learner import Learner
from deltaloom.train.loop import Loop
from deltaloom.train.optimizer import AdamW
from deltaloom.train.schedule import Schedule, make_schedule
from deltaloom.train.settings import Settings, check_conflicts, new_settings, resumed_settings
from deltaloom.train.sizing import PASS_ROWS, TrainingFit, fit_training
from deltaloom.train.start import check_same_start, config_of, digests, initial_adapter
from deltaloom.train.state import Run

_log = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]


def run_training(
    model: PathLike,
    data: PathLike,
    out: PathLike,
    options: TrainingOptions,
    progress: Progress,
    watch: Callable[[History], object],
) -> History:
    given = check_options(TrainingOptions, options, OptionError)
    check_conflicts(given)
    model, data, out = _text(model, "model"), expanded(_text(data, "data")), expanded(_text(out, "out"))
    for name, path in ("model", model), ("adapter", given.get("adapter")):
        if path and _is_same_file(out, expanded(path)):
            raise OptionError(f"{out} holds the {name} that training starts from. Name another folder to write to.")
    folder = Folder(out, **{name: given.get(name, False) for name in ("resume", "overwrite", "full")})
    saved, values = folder.saved()
    if given.get("full"):
        check_exportable(model)
    resumed = saved and resumed_settings(given, saved.settings)
    source = open_checkpoint(model, quant=resumed.quant if resumed else given.get("quant"))
    settings = resumed or new_settings(given, source.spec)
    started = datetime.fromisoformat(saved.started) if saved else datetime.now()
    adapter = initial_adapter(source, settings)
    template = read_template(Path(settings.chat_template)) if settings.chat_template else None
    corpus = _read(data, source, template or source.chat_template, settings, started, progress)
    schedule = make_schedule(corpus, settings)
    rows, fitted = _fit(source, given, schedule, adapter, saved.rows if saved else None)
    history = saved.history if saved else History(schedule.steps)
    run = Run(settings, digests(source, corpus, adapter), started.isoformat(), rows, history, config_of(source.spec))
    if saved:
        check_same_start(run, saved)
    if history.finished:
        _log.info("The run in %s has already finished.", out)
        return history
    _log.info(_summary(schedule, fitted))
    if given.get("resume"):
        _log.info("Resuming after step %d.", len(history.losses))

    with folder.locked(), closing(Learner(fitted, source.tensors, adapter, progress)) as learner:
        del adapter  # The learner has its own copy.
        optimizer = AdamW(learner, settings.weight_decay)

        def write_result(draft: Path) -> None:
            if settings.full:  # BF16 would round most of a short run's changes away.
                write_checkpoint(draft, model, learner.tensors(), keep_types=False, one_file=True)
                if template:
                    (draft / "chat_template.jinja").write_bytes(template.encode())
            else:
                write_adapter(draft, learner.adapter(), source)

        def save() -> None:
            folder.save(run, {} if history.finished else optimizer.state(), write_result)

        if history.losses:
            optimizer.restore(values, len(history.losses))
        else:
            folder.begin(run)
        with deferred_interrupts() as interrupted:
            Loop(learner, optimizer, schedule, rows, history, save, watch, interrupted).run(given.get("save_every"))
            if not history.finished:
                _log.warning("Stopped after step %d, and saved in %s. Continue with --resume.", optimizer.steps, out)
    return history


def _text(path: object, name: str) -> str:
    if not isinstance(path, str | os.PathLike) or not (text := os.fspath(path)):
        raise OptionError(f"{name} must be a path, not {type(path).__name__ if path else repr(path)}")
    return text


def _is_same_file(one: Path, other: Path) -> bool:
    """Comparing resolved paths would miss a second mount, and on macOS another case."""
    try:
        return one.samefile(other)
    except OSError:
        return False


def _read(
    data: Path, source: ModelFiles, template: str | None, settings: Settings, today: datetime, progress: Progress
) -> Corpus:
    encoder = SampleEncoder(source, template, settings.context, today, cut=settings.cut)
    return read_corpus(data, encoder, raw=settings.raw or not template, skip_bad=settings.skip_bad, progress=progress)


def _fit(
    source: ModelFiles, given: Mapping[str, Any], schedule: Schedule, adapter: Adapter | None, rows: int | None
) -> tuple[int, TrainingFit]:
    """The most tokens in a pass, unless that is given, and how such a pass fits in memory."""
    options = EngineOptions(
        device=given.get("device"),
        threads=given.get("threads"),
        memory=given.get("memory"),
        quant=schedule.settings.quant,
    )
    loras = {name: LoraShape(len(lora.down), lora.scale) for name, lora in adapter.items()} if adapter else None
    corpus = schedule.corpus
    longest = int(corpus.lengths.max())

    def fit(rows: int) -> tuple[int, TrainingFit]:
        held = corpus.nbytes + 3 * schedule.trained.nbytes  # An epoch's order, and the lengths.
        return rows, fit_training(source.spec, source.tensors, options, rows=rows, loras=loras, held_bytes=held)

    if rows:
        return fit(rows)
    if longest < (wanted := min(PASS_ROWS, longest * schedule.settings.batch)):
        with suppress(OptionError):
            return fit(wanted)
    try:
        return fit(longest)
    except OptionError as error:
        line = corpus.lines[corpus.records[corpus.lengths.argmax()]]
        raise OptionError(
            f"{error}\nThe longest sample, from line {line}, has {longest:,} tokens. "
            "--context sets a limit, with --cut or --skip-bad."
        ) from None


def _summary(schedule: Schedule, fitted: TrainingFit) -> str:
    corpus, settings = schedule.corpus, schedule.settings
    return (
        f"records: {len(corpus.lines):,} | samples: {len(schedule.trained):,}, and {len(schedule.held_out):,} held out"
        f" | tokens: {len(corpus.tokens):,}, of which {corpus.scored.sum():,} carry loss\n"
        f"steps: {schedule.steps:,} | epochs: {schedule.steps / schedule.epoch_steps:.3g} | batch: {settings.batch}"
        f" | learning rate: {settings.lr:g} | memory: {size_text(fitted.memory.total_bytes)}"
    )
