// y = table[tokens]. A thread decodes one span.

#include "spans.wgsl"
{{ read("tokens", "u32") }}
{{ write("y", "f32") }}

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) at: vec3u) {
    if at.x >= SPANS {
        return;
    }
    let span = table_span(tokens(at.y), at.x);
    for (var index = 0u; index < min(SPAN, DEPTH - at.x * SPAN); index++) {
        let half = index * 2u / SPAN;
        let words = select(span.low, span.high, half == 1u);
        #if quantised
        let value = span.scale * f32(span.steps[half]) * signed_bytes(words[index / 4u % 4u])[index % 4u] - span.minimums[half];
        #else
        let value = words[index % 4u];
        #endif
        set_y(at.y * DEPTH + at.x * SPAN + index, value);
    }
}
