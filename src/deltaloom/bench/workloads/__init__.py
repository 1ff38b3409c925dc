"""The workloads. To add one, write its generator and give it a line in `WORKLOADS`.

A generator sets up and warms up, and then yields the readings of one round after another. In each round we go first
and the peer straight after, so that both meet the machine in the same mood.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, get_args

from deltaloom.bench.figures import Rounds
from deltaloom.bench.workloads import batching, drafting, reuse, serving, single, startup
from deltaloom.errors import OptionError
from deltaloom.formats.fields import LARGEST_SIZE
from deltaloom.options import Drafter


@dataclass(frozen=True)
class Workload:
    """`context` and `slots` are the least that it needs. One that measures `memory` needs only one round.

    `mtp_with` holds the values of the user's `drafter`, None among them, with which it needs the model's MTP head.
    One that is `sized` takes a number after the rig: its prompt's tokens, or its streams.
    """

    rounds: Callable[..., Rounds]
    context: int
    slots: int = 1
    memory: bool = False
    chat: bool = False
    mtp_with: tuple[Drafter | None, ...] = ()
    sized: Literal["tokens", "streams"] | None = None


WORKLOADS = {
    "prefill": Workload(single.prefill, single.PROMPT + 1, sized="tokens"),
    "decode": Workload(single.decode, 1 + single.ANSWER),
    "single": Workload(single.both, single.PROMPT + 1, sized="tokens"),
    "run": Workload(startup.run, startup.LEAST_CONTEXT),
    "start": Workload(startup.start, startup.LEAST_CONTEXT),
    "long": Workload(single.long, single.LONG_CONTEXT, sized="tokens"),
    "memory": Workload(startup.memory, startup.LEAST_CONTEXT, memory=True),
    "busy": Workload(single.busy, 1 + single.ANSWER),
    "streams": Workload(batching.streams, batching.STREAM_CONTEXT, batching.STREAMS),
    "pause": Workload(batching.pause, single.LONG_CONTEXT, slots=2),
    "conversation": Workload(reuse.conversation, reuse.CONVERSATION_CONTEXT, chat=True),
    "cached": Workload(reuse.cached, single.LONG_CONTEXT),
    "drafting": Workload(drafting.drafting, drafting.DRAFT_CONTEXT, mtp_with=(None, "mtp")),
    "editing": Workload(drafting.editing, drafting.EDIT_CONTEXT, chat=True, mtp_with=("mtp",)),
    "drafting-streams": Workload(drafting.streams, batching.STREAM_CONTEXT, batching.STREAMS, mtp_with=("mtp",)),
    "drafting-prefill": Workload(drafting.prefill, single.PROMPT + 1, mtp_with=(None, *get_args(Drafter))),
    "http": Workload(serving.overhead, batching.STREAM_CONTEXT, batching.STREAMS),
    "http-single": Workload(serving.alone, serving.ALONE_CONTEXT),
    "http-streams": Workload(serving.streams, batching.STREAM_CONTEXT, batching.STREAMS),
    "http-conversation": Workload(serving.conversation, reuse.CONVERSATION_CONTEXT, chat=True),
    "http-drafting": Workload(serving.drafts, drafting.DRAFT_CONTEXT, mtp_with=(None, "mtp")),
    "http-schema": Workload(serving.schema, serving.ALONE_CONTEXT, chat=True),
    "http-agent": Workload(serving.agent, serving.AGENT_CONTEXT, chat=True),
    "http-sampling": Workload(serving.sampling, serving.ALONE_CONTEXT),
    "http-tokenize": Workload(serving.tokenize, serving.TEXT_CONTEXT),
    "default-streams": Workload(partial(serving.streams, as_given=True), batching.STREAM_CONTEXT, sized="streams"),
    "default-conversation": Workload(
        partial(serving.conversation, as_given=True), reuse.CONVERSATION_CONTEXT, chat=True
    ),
}
MOST_STREAMS = 256  # Both servers' limit on slots.


def find_workload(name: str) -> Workload:
    """By its name, which may end in a size, as `prefill:33` does."""
    kind, colon, digits = name.partition(":")
    if not (workload := WORKLOADS.get(kind)):
        raise OptionError(f"there is no workload {kind!r}; the workloads are {', '.join(WORKLOADS)}")
    if not colon:
        return workload
    if not workload.sized:
        raise OptionError(f"{kind} takes no size; {', '.join(key for key in WORKLOADS if WORKLOADS[key].sized)} do")
    most = MOST_STREAMS if workload.sized == "streams" else LARGEST_SIZE
    if not (re.fullmatch(r"[0-9]{1,18}", digits) and 1 <= (size := int(digits)) <= most):
        raise OptionError(f"{kind} takes a number of {workload.sized} from 1 to {most}, not {digits!r}")
    context = single.context_after(size) if workload.sized == "tokens" else workload.context
    return replace(workload, rounds=lambda rig: workload.rounds(rig, size), context=context)
