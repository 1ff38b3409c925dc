// The gated delta rule, token by token. A workgroup has one value head of one sequence, with its state in registers:
// each thread keeps four columns of one band of BAND rows.
//
// With `norm`, this is all of a GDN layer after its convolution: q, k and v are raw and side by side, the two gates
// are raw too, and y passes the gated norm.
//
// Other value heads may still be replaying the rows of `key_stash` that a write-back frees. So tentative keys go to
// `used_keys`, and `log_keys.wgsl` moves them once all heads are done.

#include "reduce.wgsl"
#include "carry.wgsl"
#for port in ("q", "k", "v", "log_decay", "beta", "rate", "bias", "norm", "gate", "key_stash")
{{ read(port, "f32") }}
#endfor
#for port in ("decay_stash", "update_stash", "used_keys", "y")
{{ write(port, "f32") }}
#endfor
{{ write("state", "vec4f") }}

const QUADS = VALUE_DIM / 4u;
const BANDS = (KEY_DIM + BAND - 1u) / BAND;
const KEYS = KEY_HEADS * KEY_DIM;

var<workgroup> key_query: array<vec2f, THREADS + BAND>;  // Zero past KEY_DIM.
var<workgroup> updates: array<f32, THREADS>;
var<workgroup> partials: array<vec4f, THREADS>;

// One column of S^T k or S^T q, from each thread's part of it.
fn over_bands(thread: u32, partial: vec4f) -> f32 {
    partials[thread] = partial;
    workgroupBarrier();
    var sum = 0.0;
    for (var band = 0u; band < BANDS && thread < VALUE_DIM; band++) {
        sum += partials[band * QUADS + thread / 4u][thread % 4u];
    }
    return sum;
}

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
    let share = share_of(thread.group.y);
    let head = thread.group.x;
    let key_head = {{"head % KEY_HEADS" if tiled else "head / (VALUE_HEADS / KEY_HEADS)"}};
    let has_key = thread.index < KEY_DIM;
    let has_value = thread.index < VALUE_DIM;
    let key_column = key_head * KEY_DIM + min(thread.index, KEY_DIM - 1u);
    let value_column = head * VALUE_DIM + min(thread.index, VALUE_DIM - 1u);
    let quad = thread.index % QUADS * 4u;
    let top = min(thread.index / QUADS * BAND, KEY_DIM);
    let stored = ((share.slot * VALUE_HEADS + head) * KEY_DIM + top) * QUADS + quad / 4u;

    key_query[THREADS + thread.index % BAND] = vec2f();
    #for row in range(band)
    var state{{row}} = vec4f();
    if top + {{row}}u < KEY_DIM && !share.fresh {
        state{{row}} = state(stored + {{row}}u * QUADS);
    }
    #endfor

    for (var leg = 0; leg < 2; leg++) {
        let new_rows = leg == 1;
        for (var index = 0u; index < leg_rows(share, new_rows); index++) {
            let row = share.first_row + index;
            var decay = 0.0;
            var update = 0.0;
            var own = vec2f();  // This thread's element of k and of q.
            if new_rows {
                own = select(own, vec2f(k(row * KEY_PERIOD + K_OFFSET + key_column), q(row * KEY_PERIOD + key_column)), has_key);
                #if "norm" in ports
                let squares = total(thread, vec4f(own * own, 0.0, 0.0));
                own = vec2f(l2_normed(own.x, squares.x, KEY_SCALE), l2_normed(own.y, squares.y, QUERY_SCALE));
                decay = exact_exp(rate(head) * softplus(log_decay(row * VALUE_HEADS + head) + bias(head)));
                #else
                decay = exact_exp(log_decay(row * VALUE_HEADS + head));
                #endif
            }
            #if "key_stash" in ports
            else {
                let entry = share.first_pending + index;
                own.x = select(0.0, key_stash(entry * KEYS + key_column), has_key);
                decay = decay_stash(entry * VALUE_HEADS + head);
                update = update_stash(entry * VALUE_HEADS * VALUE_DIM + value_column);
            }
            #endif
            key_query[thread.index] = own;
            workgroupBarrier();
            #for row in range(band)
            let pair{{row}} = key_query[top + {{row}}u];
            #endfor

            if new_rows {
                var recalled = vec4f();
                #for row in range(band)
                recalled = fma(state{{row}}, vec4f(pair{{row}}.x), recalled);
                #endfor
                let error = fma(-decay, over_bands(thread.index, recalled), v(row * VALUE_PERIOD + V_OFFSET + value_column));
                update = {{"sigmoid" if "norm" in ports}}(beta(row * VALUE_HEADS + head)) * error;
                #if "key_stash" in ports
                let entry = share.first_logged + index;
                if share.tentative && thread.index == 0u {
                    set_decay_stash(entry * VALUE_HEADS + head, decay);
                }
                if share.tentative && has_value {
                    set_update_stash(entry * VALUE_HEADS * VALUE_DIM + value_column, update);
                }
                if share.tentative && has_key {
                    set_used_keys(row * KEYS + key_column, own.x);  // The same bits from each head that shares it.
                }
                #endif
            }
            updates[thread.index] = update;
            workgroupBarrier();

            let four = vec4f(updates[quad], updates[quad + 1u], updates[quad + 2u], updates[quad + 3u]);
            var answer = vec4f();
            #for row in range(band)
            state{{row}} = fma(four, vec4f(pair{{row}}.x), decay * state{{row}});
            answer = fma(state{{row}}, vec4f(pair{{row}}.y), answer);
            #endfor
            if new_rows {
                let at = row * VALUE_HEADS * VALUE_DIM + value_column;
                var value = over_bands(thread.index, answer);
                #if "norm" in ports
                let factor = rms_factor(total(thread, vec4f(value * value)).x, VALUE_DIM, EPS);
                value = value * factor * norm(value_column % VALUE_DIM) * silu(gate(at));
                #endif
                if has_value {
                    set_y(at, value);
                }
            }
        }
        storageBarrier();
        #for row in range(band)
        if top + {{row}}u < KEY_DIM && stores_after(share, new_rows) {
            set_state(stored + {{row}}u * QUADS, state{{row}});
        }
        #endfor
    }
}
