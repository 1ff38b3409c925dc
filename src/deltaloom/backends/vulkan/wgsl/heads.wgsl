// Readies one head of one row: a query goes to `queries`, and a key or a value to its page. Queries and keys first
// pass their RMS norm and rope, if those are given.

#include "reduce.wgsl"
#for port in ("q", "k", "v", "q_norm", "k_norm", "angles")
{{ read(port, "f32") }}
#endfor
#for port in ("positions", "row_sequences", "page_table")
{{ read(port, "u32") }}
#endfor
#set coded = "key_scales" in ports
#for port in ("keys", "values")
{{ write(port, "u32" if coded else "vec2u") }}
#endfor
#for port in ("key_scales", "value_scales", "queries")
{{ write(port, "f32") }}
#endfor

var<workgroup> channels: array<f32, THREADS>;

#if "keys" in ports
// Four channels, from `column` on.
fn store(row: u32, kv_head: u32, column: u32, is_key: bool) {
    let position = positions(row);
    let page = page_table(row_sequences(row) * counts.sequence_pages + position / PAGE_TOKENS);
    let at = ((page * PAGE_TOKENS + position % PAGE_TOKENS) * KV_HEADS + kv_head) * (DIM / 4u) + column / 4u;
    let four = vec4f(channels[column], channels[column + 1u], channels[column + 2u], channels[column + 3u]);
    #if coded
    var peak = 0u;
    for (var other = 0u; other < KV_BLOCK; other++) {
        peak = max(peak, bitcast<u32>(channels[column - column % KV_BLOCK + other]) & MAGNITUDE);
    }
    let scale = unpack2x16float(half_bits(bitcast<f32>(peak) / 127.0)).x;
    let codes = clamp(round(four / scale), vec4f(-127.0), vec4f(127.0));
    let packed = select(0u, packed_bytes(codes), scale > 0.0 && peak <= INFINITY);
    #else
    let packed = vec2u(half_bits(four.x) | (half_bits(four.y) << 16u), half_bits(four.z) | (half_bits(four.w) << 16u));
    #endif
    #for kind in ("key", "value")
    if {{"!" if loop.last}}is_key {
        set_{{kind}}s(at, packed);
        #if coded
        set_{{kind}}_scales(at / (KV_BLOCK / 4u), scale);
        #endif
    }
    #endfor
}
#endif

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
    let row = thread.group.y;
    let head = thread.group.x;  // The queries, then the keys, then the values.
    let column = min(thread.index, DIM - 1u);
    let is_query = head < HEADS;
    let is_value = head >= HEADS + KV_HEADS;
    var value = 0.0;
    var weight = 1.0;
    #if "q" in ports
    if is_query {
        value = q((row * HEADS + head) * PERIOD + OFFSET + column);
        weight = {{"q_norm(column)" if "q_norm" in ports else "1.0"}};
    }
    #endif
    #if "keys" in ports
    let kv_head = (head - HEADS) % KV_HEADS;
    if !is_query {
        let at = (row * KV_HEADS + kv_head) * DIM + column;
        value = select(k(at), v(at), is_value);
        weight = {{"k_norm(column)" if "k_norm" in ports else "1.0"}};
    }
    #endif

    #if "q_norm" in ports or "k_norm" in ports
    let squares = total(thread, vec4f(select(0.0, value * value, thread.index < DIM))).x;
    value = select(value * rms_factor(squares, DIM, EPS) * weight, value, is_value);
    #endif
    #if "angles" in ports
    channels[thread.index] = value;
    workgroupBarrier();
    if !is_value && column < 2u * PAIRS {
        let at = row * 2u * PAIRS + column % PAIRS;
        let partner = channels[(column + PAIRS) % (2u * PAIRS)];
        value = fma(value, angles(at), select(partner, -partner, column < PAIRS) * angles(at + PAIRS));
    }
    workgroupBarrier();
    #endif

    #if "q" in ports
    if is_query && thread.index < DIM {
        set_queries((row * HEADS + head) * DIM + column, value);
    }
    #endif
    #if "keys" in ports
    channels[thread.index] = select(clamp(value, -HALF_MAX, HALF_MAX), value, is_nan(value));
    workgroupBarrier();
    if !is_query && thread.index < DIM / 4u {
        store(row, kv_head, thread.index * 4u, !is_value);
    }
    #endif
}
