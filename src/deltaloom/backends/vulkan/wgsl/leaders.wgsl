// Ends a round of a `Tally`: sets a bit for each token that scores above all but LEADERS, and lets the scores fade.
// No score is negative, so their bits have their order, and a search finds that bar two bits at a time.

#include "reduce.wgsl"
{{ write("token_scores", "u32") }}
{{ write("leader_bits", "u32") }}

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
    var bar = 0u;
    for (var shift = 30; shift >= 0; shift -= 2) {
        let bars = bar + (vec4u(1u, 2u, 3u, 3u) << vec4u(u32(shift)));
        var reaching = vec4f();
        for (var token = thread.index; token < VOCAB; token += THREADS) {
            reaching += vec4f(vec4u(token_scores(token)) >= bars);
        }
        let too_many = vec4u(total(thread, reaching) > vec4f(f32(LEADERS)));
        bar += (too_many.x + too_many.y + too_many.z) << u32(shift);
    }
    storageBarrier();
    for (var first = thread.index * 32u; first < VOCAB; first += THREADS * 32u) {
        var word = 0u;
        for (var token = first; token < min(first + 32u, VOCAB); token++) {
            let score = token_scores(token);
            word |= u32(score > bar) << (token - first);
            set_token_scores(token, bitcast<u32>(bitcast<f32>(score) * MEMORY));
        }
        set_leader_bits(first / 32u, word);
    }
}
