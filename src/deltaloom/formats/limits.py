"""Which sizes make a network that can be planned."""

from deltaloom.formats.fields import LARGEST_SIZE, Fields
from deltaloom.formats.spec import ModelSpec

MOST_LAYERS = 1024
_MOST_EXPERTS = 4096
_MOST_HEAD_DIM = 1024
_MOST_CONV_TAPS = 16


def check_spec(spec: ModelSpec, settings: Fields) -> None:
    """Refuses sizes that are each positive, but do not make a network together."""
    attention, gdn = spec.attention, spec.gdn
    limits = {
        "attention head size": (attention.head_dim, _MOST_HEAD_DIM),
        "query width": (attention.heads * attention.head_dim, LARGEST_SIZE),
        "rotary size": (attention.rotary_dim, attention.head_dim),
    }
    if "attention" not in spec.layers:
        raise settings.error("a model with no full-attention layer is not supported")
    if attention.heads % attention.kv_heads:
        raise settings.error(f"{attention.heads} query heads cannot share {attention.kv_heads} KV heads evenly")
    if attention.rotary_dim < 2 or attention.rotary_dim % 2:
        raise settings.error(f"the rotary size should be positive and even, not {attention.rotary_dim}")
    if attention.rope_gain != 1 and not attention.normed:
        raise settings.error(f"yarn rope scaling is not supported in a {spec.architecture} model")
    if moe := spec.moe:
        limits |= {
            "number of experts": (moe.experts, _MOST_EXPERTS),
            "number of experts for a token": (moe.active, moe.experts),
            "height of the stacked experts": (moe.experts * max(moe.intermediate, spec.hidden), LARGEST_SIZE),
        }
    if gdn:
        if gdn.value_heads % gdn.key_heads:
            raise settings.error(f"{gdn.value_heads} GDN value heads cannot share {gdn.key_heads} key heads evenly")
        limits |= {
            "GDN head size": (max(gdn.key_dim, gdn.value_dim), _MOST_HEAD_DIM),
            "GDN width": (2 * gdn.key_heads * gdn.key_dim + gdn.value_heads * gdn.value_dim, LARGEST_SIZE),
            "convolution length": (gdn.conv_taps, _MOST_CONV_TAPS),
        }
    for what, (size, most) in limits.items():
        if size > most:
            raise settings.error(f"the {what} is {size}, and should be at most {most}")
