// LoRA's first product, after an RMS norm if there is one. A workgroup has RANK_STEP columns of one row.

#include "reduce.wgsl"
#for port in ("x", "norm", "gains")
{{ read(port, "f32") }}
#endfor
#for port in ("adapters", "places", "down")
{{ read(port, "u32") }}
#endfor
{{ write("y", "f32") }}

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
    let row = thread.group.y;
    let column = thread.group.x * RANK_STEP;
    let place = adapters(row) * (LORA_COLUMN + 1u);
    if column >= places(place + LORA_RANK) {
        return;
    }
    let first = places(place + LORA_START) + column;
    var sums = vec4f();
    var squares = 0.0;
    for (var at = thread.index; at < DEPTH; at += THREADS) {
        var value = x(row * DEPTH + at);
        #if "norm" in ports
        squares = fma(value, value, squares);
        value *= norm(at);
        #endif
        for (var index = 0u; index < RANK_STEP; index++) {
            let element = (first + index) * DEPTH + at;
            sums[index] = fma(value, unpack2x16float(down(element / 2u))[element % 2u], sums[index]);
        }
    }
    sums = total(thread, sums);
    #if "norm" in ports
    sums *= rms_factor(total(thread, vec4f(squares)).x, DEPTH, EPS);
    #endif
    if thread.index < RANK_STEP {
        set_y(row * LOW_WIDTH + column + thread.index, sums[thread.index] * gains(first + thread.index));
    }
}
