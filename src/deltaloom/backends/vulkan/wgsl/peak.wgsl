// Multiplies and adds in registers, and does next to nothing else: the yardstick of `deltaloom profile`.

{{ read("x", "u32") }}
{{ write("y", "u32") }}

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) thread: u32) {
    #set type = "i32" if int8 else "f32"
    // Not a `let`: for Metal, wgpu declares a variable for each operand of a packed product, and so twice for one value.
    var factor = x(thread);
    #for sum in range(sums)
    var sum{{sum}} = {{type}}(x(thread + {{sum}}u));
    #endfor
    for (var turn = 0u; turn < TURNS; turn++) {
        #for sum in range(sums)
        #if int8
        sum{{sum}} += dot4I8Packed(bitcast<u32>(sum{{sum}}), factor);
        #else
        sum{{sum}} = fma(sum{{sum}}, bitcast<f32>(factor), sum{{sum}});
        #endif
        #endfor
    }
    var seen = 0u;
    #for sum in range(sums)
    seen |= bitcast<u32>(sum{{sum}});
    #endfor
    if seen != 0u {
        set_y(0u, seen);
    }
}
