// One sequence's share of a step, in the terms of `plan.kernels`.

{{ read("positions", "u32") }}
{{ read("spans", "vec2u") }}
{{ read("sequence_slots", "u32") }}
{{ read("carries", "vec4u") }}

struct Share {
    slot: u32,
    first_row: u32,
    rows: u32,
    fresh: bool,  // Its state counts as zero.
    first_pending: u32,  // A row of the stashes, as is `first_logged`.
    pending: u32,
    first_logged: u32,
    write_back: bool,
    tentative: bool,
}

fn share_of(sequence: u32) -> Share {
    let span = spans(sequence);
    let carry = carries(sequence);
    let stash = carry[STASH] * STASH_ROWS;
    let write_back = carry[WRITE_BACK] != 0u;
    return Share(
        sequence_slots(sequence), span.x, span.y - span.x, span.y > span.x && positions(span.x) == 0u,
        stash, carry[PENDING], stash + select(carry[PENDING], 0u, write_back), write_back, carry[TENTATIVE] != 0u,
    );
}

// A kernel runs two legs through the same code, so that replay is exact: the pending rows, then the new ones.
fn leg_rows(share: Share, new_rows: bool) -> u32 {
    return select(share.pending, share.rows, new_rows);
}

fn stores_after(share: Share, new_rows: bool) -> bool {
    return select(share.tentative && share.write_back, !share.tentative, new_rows);
}
