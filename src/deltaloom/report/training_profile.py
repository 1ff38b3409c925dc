"""Runs a real pass of training while its kernels are timed."""

from contextlib import closing
from time import perf_counter

import numpy as np

from deltaloom.backends.backend import backend
from deltaloom.errors import OptionError
from deltaloom.formats.checkpoint import open_checkpoint
from deltaloom.options import EngineOptions
from deltaloom.progress import Progress
from deltaloom.report.limits import measure_limits
from deltaloom.report.profile import ProfileReport
from deltaloom.report.sections import section
from deltaloom.report.training import fitted_report
from deltaloom.train.learner import Learner, Sample
from deltaloom.train.settings import new_settings
from deltaloom.train.start import initial_adapter


def profile_training(model: str, options: EngineOptions, rank: int | None, progress: Progress) -> ProfileReport:
    """Times the second of two passes, since the first touches the memory. The optimiser is left out."""
    source = open_checkpoint(model, quant=options.get("quant"))
    report = fitted_report(source.name, source.spec, source.tensors, options, rank)
    if report.host.for_another_machine:
        raise OptionError("--memory is more than this machine has free")
    fitted = report.fitted
    adapter = initial_adapter(source, new_settings({"rank": rank}, source.spec)) if rank else None
    tokens = np.random.default_rng(0).integers(source.spec.vocab, size=report.tokens, dtype=np.int32)
    seconds = []
    with closing(Learner(fitted, source.tensors, adapter, progress)) as learner:

        def learn() -> None:
            began = perf_counter()
            learner.learn([Sample(tokens, np.arange(len(tokens)) > 0)], 1 / len(tokens))
            seconds.append(perf_counter() - began)

        learner.program.time(learn)
        timeline = learner.program.time(learn)
    timed = section("train", timeline, range(len(timeline.runs)), seconds[-1])
    limits = measure_limits(fitted.device, fitted.threads, progress)
    return ProfileReport(source.name, backend(fitted.device).describe(), fitted.threads, limits, [timed])
