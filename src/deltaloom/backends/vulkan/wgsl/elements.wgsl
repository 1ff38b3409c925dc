// The kernels in which each element of y, of COLUMNS columns, has a thread and a formula.

#for port in ("x", "other", "rate", "bias", "frequencies", "guesses", "window", "window_stash", "scores", "shared_gate", "residual")
{{ read(port, "f32") }}
#endfor
#for port in ("output_rows", "positions", "guess_rows", "sequence_slots", "routes")
{{ read(port, "u32") }}
#endfor
{{ read("carries", "vec4u") }}
{{ write("y", "f32") }}

fn element(row: u32, column: u32) -> f32 {
    let at = row * COLUMNS + column;
    #if kernel == "add"
    return x(at) + other(at);
    #elif kernel == "silu_gate"
    return x(at) * silu(other(at));
    #elif kernel == "sigmoid_gate"
    return x(at) * sigmoid(other(at));
    #elif kernel == "sigmoid"
    return sigmoid(x(at));
    #elif kernel == "log_decay"
    return rate(column) * softplus(x(at) + bias(column));
    #elif kernel == "take_rows"
    return x(output_rows(row) * COLUMNS + column);
    #elif kernel == "slice"
    return x(at / DIM * PERIOD + OFFSET + at % DIM);
    #elif kernel == "concat"
    let source = row * WIDTH + column % WIDTH;
    return select(x(source), other(source), column >= WIDTH);
    #elif kernel == "rope_angles"
    return cos_sin(f32(positions(row)) * frequencies(column % PAIRS))[column / PAIRS];
    #elif kernel == "mix_experts"
    var best = 0.0;
    var sums = vec2f();  // Of the weighted experts, and of their weights.
    for (var rank = 0u; rank < ACTIVE; rank++) {
        let route = routes((row * ACTIVE + rank) * ROUTE_COLUMNS + PLACE);
        let score = scores(row * EXPERTS + routes(route * ROUTE_COLUMNS + EXPERT));
        best = select(best, score, rank == 0u);
        sums = fma(vec2f(exact_exp(score - best)), vec2f(x(route * COLUMNS + column), 1.0), sums);
    }
    return fma(other(at), sigmoid(shared_gate(row)), sums.x / sums.y) + residual(at);
    #elif kernel == "minus_infinity"
    var bits = ~MAGNITUDE;  // No constant may be infinite.
    return bitcast<f32>(bits | INFINITY);
    #elif kernel == "recall"
    if bitcast<i32>(guess_rows(row)) >= 0 {
        return guesses(guess_rows(row) * COLUMNS + column);
    }
    #if "window_stash" in ports
    let carry = carries(row);
    if carry[PENDING] > 0u {
        return window_stash((carry[STASH] * STASH_ROWS + carry[PENDING] - 1u) * COLUMNS + column);
    }
    #endif
    return window(((sequence_slots(row) + 1u) * HISTORY - 1u) * COLUMNS + column);
    #endif
}

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) at: vec3u) {
    if at.x < COLUMNS {
        set_y(at.y * COLUMNS + at.x, element(at.y, at.x));
    }
}
