"""What a new process costs, in time and in memory."""

from deltaloom.bench.figures import Reading, Rounds
from deltaloom.bench.launch import DELTALOOM, Launch, Question, launch_run, run_arguments
from deltaloom.bench.processes import seconds_to_exit
from deltaloom.bench.rig import WORDS, Rig
from deltaloom.bench.workloads.single import ANSWER

START_CONTEXT, LEAST_CONTEXT = 8192, 128

# The peer's server stops one token short of its context, and either engine may add a BOS.
SPARE_TOKENS = 3


def start(rig: Rig) -> Rounds:
    context = min(START_CONTEXT, rig.longest)
    _launch(rig, context, _story(rig))  # Kernels are compiled and the file is in the page cache after this.
    while True:
        ours, peer = _launch(rig, context, _story(rig))
        seconds = peer.seconds if peer else None
        details = _launch_details(context, ours, peer)
        yield [
            Reading("process start to first token", "s", ours.seconds, seconds, lower_is_better=True, details=details),
            *_peak_memory(f"peak memory by then, context {context:,}", context, ours, peer),
        ]


def run(rig: Rig) -> Rounds:
    """The peer gets a small context. By default it would take the model's whole, and spend seconds on clearing it."""

    def seconds(new_tokens: int) -> tuple[float, float | None]:
        question = _story(rig)
        arguments = run_arguments(rig.path, rig.as_given(), question, new_tokens)
        ours = seconds_to_exit("deltaloom run", [*DELTALOOM, "run", *arguments])
        command = rig.peer and rig.peer.run_command(min(START_CONTEXT, rig.longest), question, new_tokens)
        return ours, seconds_to_exit("llama-completion", command) if command else None

    seconds(1)
    while True:
        yield [Reading(f"the whole command, for {ANSWER} tokens", "s", *seconds(ANSWER), lower_is_better=True)]


def memory(rig: Rig) -> Rounds:
    context = min(START_CONTEXT, rig.longest)
    launch_run(rig.path, rig.options(context), Question("Hello", chat=False))  # The compiler's memory must not count.
    while True:
        question = Question(rig.fresh_text(context - SPARE_TOKENS), chat=False)
        yield _peak_memory(f"peak memory, context {context:,} full", context, *_launch(rig, context, question))


def _story(rig: Rig) -> Question:
    return Question(f"Tell me a story about the {rig.random.choice(WORDS)}.", chat=bool(rig.checkpoint.chat_template))


def _launch(rig: Rig, context: int, question: Question) -> tuple[Launch, Launch | None]:
    ours = launch_run(rig.path, {**rig.options(context), "context": context, "slots": 1}, question)
    return ours, rig.peer.launch(context, question) if rig.peer else None


def _launch_details(context: int, ours: Launch, peer: Launch | None) -> dict[str, int]:
    details = {"context": context, "prompt_tokens": ours.prompt_tokens}
    return details | {"peer_prompt_tokens": peer.prompt_tokens} if peer else details


def _peak_memory(name: str, context: int, ours: Launch, peer: Launch | None) -> list[Reading]:
    """Nothing, where the system does not tell."""
    if not ours.peak_bytes:
        return []
    peer_mib = peer.peak_bytes / 2**20 if peer and peer.peak_bytes else None
    details = _launch_details(context, ours, peer)
    return [Reading(name, "MiB", ours.peak_bytes / 2**20, peer_mib, lower_is_better=True, details=details)]
