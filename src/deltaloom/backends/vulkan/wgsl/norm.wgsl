// An RMS norm if there is a weight, or else an L2 norm. A workgroup has one group of one row.

#include "reduce.wgsl"
{{ read("x", "f32") }}
{{ read("weight", "f32") }}
{{ write("y", "f32") }}

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
    let start = (thread.group.y * GROUPS + thread.group.x) * DIM;
    var squares = 0.0;
    for (var column = thread.index; column < DIM; column += THREADS) {
        squares += x(start + column) * x(start + column);
    }
    squares = total(thread, vec4f(squares)).x;
    for (var column = thread.index; column < DIM; column += THREADS) {
        #if "weight" in ports
        set_y(start + column, x(start + column) * rms_factor(squares, DIM, EPS) * weight(column));
        #else
        set_y(start + column, l2_normed(x(start + column), squares, SCALE));
        #endif
    }
}
