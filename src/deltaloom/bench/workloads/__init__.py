"""The workloads. To add one, write its generator and give it a line in `WORKLOADS`.

A generator sets up and warms up, and then yields the readings of one round after another. In each round we go first
and the peer straight after, so that both meet the machine in the same mood.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import get_args

from deltaloom.bench.figures import Rounds
from deltaloom.bench.rig import Rig
from deltaloom.bench.workloads import batching, drafting, reuse, serving, single, startup
from deltaloom.options import Drafter


@dataclass(frozen=True)
class Workload:
    """`context` and `slots` are the least that it needs. One that is `steady` never varies, so it gets one round.

    `mtp_with` holds the values of the user's `drafter`, None among them, with which it needs the model's MTP head.
    """

    rounds: Callable[[Rig], Rounds]
    context: int
    slots: int = 1
    steady: bool = False
    chat: bool = False
    mtp_with: tuple[Drafter | None, ...] = ()


WORKLOADS = {
    "prefill": Workload(single.prefill, single.PROMPT + 1),
    "decode": Workload(single.decode, 1 + single.ANSWER),
    "start": Workload(startup.start, 128),
    "long": Workload(single.long, single.LONG_CONTEXT),
    "memory": Workload(startup.memory, 128, steady=True),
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
}
