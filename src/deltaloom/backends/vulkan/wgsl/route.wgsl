// Chooses each row's experts in one dispatch, and sorts the choices in a second. In both, a thread finds the place of
// its item by counting those that come before it, so threads share nothing and no order is left to chance.

#if sorting
{{ read("choices", "u32") }}
{{ write("y", "u32") }}

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) at: vec3u) {
    let count = {{count}} * ACTIVE;
    if at.x >= count {
        return;
    }
    let expert = choices(at.x);
    var before = vec3u();  // This expert's first route, this choice's route, and the next expert's first.
    for (var index = 0u; index < count; index++) {
        before += vec3u(vec3u(choices(index)) < expert + vec3u(0u, u32(index < at.x), 1u));
    }
    let route = before.y * ROUTE_COLUMNS;
    set_y(route + ROW, at.x / ACTIVE);
    set_y(route + EXPERT, expert);
    set_y(route + FIRST, before.x);
    set_y(route + END, before.z);
    set_y(at.x * ROUTE_COLUMNS + PLACE, before.y);
}
#else
{{ read("scores", "u32") }}
{{ write("choices", "u32") }}

// Integers in the order of the scores, so that NaNs have an order too.
fn key(row: u32, expert: u32) -> i32 {
    let bits = scores(row * EXPERTS + expert);
    return select(1, -1, bits > MAGNITUDE) * i32(bits & MAGNITUDE);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) at: vec3u) {
    if at.x >= EXPERTS {
        return;
    }
    let own = key(at.y, at.x);
    var rank = 0u;
    for (var expert = 0u; expert < EXPERTS; expert++) {
        let other = key(at.y, expert);
        rank += u32(other > own || (other == own && expert < at.x));
    }
    if rank < ACTIVE {
        set_choices(at.y * ACTIVE + rank, at.x);
    }
}
#endif
