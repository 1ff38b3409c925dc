// Adds some rows of logits to the scores of a `Tally`. A workgroup has GROUP_TOKENS tokens.

#include "reduce.wgsl"
{{ read("logits", "f32") }}
{{ read("tallied_rows", "u32") }}
{{ write("token_scores", "f32") }}

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
    let first = thread.group.x * GROUP_TOKENS;
    for (var row = tallied_rows(0u); row < tallied_rows(1u); row++) {
        var sum = 0.0;
        for (var token = thread.index * MEAN_STRIDE; token < VOCAB; token += THREADS * MEAN_STRIDE) {
            sum += logits(row * VOCAB + token);
        }
        let mean = total(thread, vec4f(sum)).x / f32((VOCAB + MEAN_STRIDE - 1u) / MEAN_STRIDE);
        for (var token = first + thread.index; token < min(first + GROUP_TOKENS, VOCAB); token += THREADS) {
            let excess = max(logits(row * VOCAB + token) - mean, 0.0);
            set_token_scores(token, fma(excess, excess, token_scores(token)));
        }
    }
}
