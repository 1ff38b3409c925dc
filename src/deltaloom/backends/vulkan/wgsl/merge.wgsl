// Merges the splits of `attend.wgsl` in order, and applies any sigmoid gate. A thread has one element.

{{ read("positions", "u32") }}
{{ read("partials", "f32") }}
{{ read("softmax", "vec2f") }}
{{ read("gate", "f32") }}
{{ write("y", "f32") }}

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) at: vec3u) {
    if at.x >= HEADS * DIM {
        return;
    }
    let head = at.y * HEADS + at.x / DIM;
    let column = at.x % DIM;
    let first = head * SPLITS;
    let last = first + min(positions(at.y) / PAGE_TOKENS + 1u, SPLITS);
    var peak = softmax(first).x;
    for (var split = first + 1u; split < last; split++) {
        peak = max(peak, softmax(split).x);
    }
    var sums = vec2f();
    for (var split = first; split < last; split++) {
        let own = softmax(split);
        sums = fma(vec2f(partials(split * DIM + column), own.y), vec2f(exact_exp(own.x - peak)), sums);
    }
    var value = sums.x / sums.y;
    #if "gate" in ports
    value *= sigmoid(gate(head * GATE_PERIOD + GATE_OFFSET + column));
    #endif
    set_y(head * DIM + column, value);
}
