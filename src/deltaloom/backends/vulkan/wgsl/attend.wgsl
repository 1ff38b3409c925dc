// Attention of one row, for four query heads that share a KV head, over one of SPLITS splits of its sequence: every
// SPLITS-th page, in order. Splits go by absolute position, so no batch or chunk changes a sum.
//
// For the scores, SHARERS neighbouring threads have one token of the page, and take its channels in turn, so that their
// loads coalesce. For the values, a thread has four channels of every SHARERS-th token. No masked entry is read.

#include "reduce.wgsl"
#for port in ("positions", "row_sequences", "page_table")
{{ read(port, "u32") }}
#endfor
{{ read("queries", "vec4f") }}
{{ write("partials", "vec4f") }}
{{ write("softmax", "vec2f") }}

#for kind in ("key", "value")
{{ read(kind ~ "s", "u32" if "key_scales" in ports else "vec2u") }}
{{ read(kind ~ "_scales", "f32") }}
fn four_{{kind}}s(at: u32) -> vec4f {
    let packed = {{kind}}s(at);
    #if "key_scales" in ports
    return signed_bytes(packed) * {{kind}}_scales(at / (KV_BLOCK / 4u));
    #else
    return vec4f(unpack2x16float(packed.x), unpack2x16float(packed.y));
    #endif
}
#endfor

const QUADS = DIM / 4u;
const GROUP = HEADS / KV_HEADS;
const TEAMS = (GROUP + 3u) / 4u;
const LOWEST = -3e38;

var<workgroup> team_queries: array<mat4x4f, QUADS>;  // A column for each head.
var<workgroup> weights: array<vec4f, PAGE_TOKENS>;
var<workgroup> parts: array<vec4f, THREADS>;

fn exp_each(powers: vec4f) -> vec4f {
    return vec4f(exact_exp(powers.x), exact_exp(powers.y), exact_exp(powers.z), exact_exp(powers.w));
}

// The sum of what SHARERS threads have, `gap` apart from `first` on.
fn joined(thread: Thread, own: vec4f, first: u32, gap: u32) -> vec4f {
    #if sharers > 1
    parts[thread.index] = own;
    workgroupBarrier();
    var sum = parts[first];
    for (var sharer = 1u; sharer < SHARERS; sharer++) {
        sum += parts[first + sharer * gap];
    }
    workgroupBarrier();
    return sum;
    #else
    return own;
    #endif
}

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
    let row = thread.group.x;
    let kv_head = thread.group.y / TEAMS;
    let split = thread.group.z;
    let heads = row * HEADS + kv_head * GROUP + min(thread.group.y % TEAMS * 4u + vec4u(0u, 1u, 2u, 3u), vec4u(GROUP - 1u));
    let end = positions(row) + 1u;
    let own_token = thread.index / SHARERS;
    let quad = thread.index % PAGE_TOKENS;
    if split * PAGE_TOKENS >= end {
        return;
    }
    if thread.index < QUADS {
        team_queries[quad] = mat4x4f({% for at in "xyzw" %}queries(heads.{{at}} * QUADS + quad), {% endfor %});
    }
    workgroupBarrier();

    var peaks = vec4f(LOWEST);
    var masses = vec4f();
    var sums = mat4x4f();
    for (var base = split * PAGE_TOKENS; base < end; base += SPLITS * PAGE_TOKENS) {
        let page = page_table(row_sequences(row) * counts.sequence_pages + base / PAGE_TOKENS);
        let start = (page * PAGE_TOKENS * KV_HEADS + kv_head) * QUADS;
        let first = max(base, SKIPPED) - base;
        let last = min(end - base, PAGE_TOKENS);
        let seen = own_token >= first && own_token < last;

        var scores = vec4f();
        for (var index = thread.index % SHARERS; index < QUADS && seen; index += SHARERS) {
            scores += four_keys(start + own_token * KV_HEADS * QUADS + index) * team_queries[index];
        }
        scores = select(vec4f(LOWEST), joined(thread, scores, own_token * SHARERS, 1u) * SCALE, seen);
        let highest = max(peaks, largest(thread, scores));
        let kept = exp_each(peaks - highest);
        peaks = highest;
        if thread.index % SHARERS == 0u {
            weights[own_token] = exp_each(scores - highest);
        }
        workgroupBarrier();

        masses *= kept;
        #for head in range(4)
        sums[{{head}}] *= kept[{{head}}];
        #endfor
        for (var token = first + thread.index / PAGE_TOKENS; token < last && quad < QUADS; token += SHARERS) {
            let four = four_values(start + token * KV_HEADS * QUADS + quad);
            let weight = weights[token];
            masses += weight;
            #for head in range(4)
            sums[{{head}}] = fma(four, vec4f(weight[{{head}}]), sums[{{head}}]);
            #endfor
        }
    }

    masses = joined(thread, masses, quad, PAGE_TOKENS);
    // A team with fewer than four heads has repeated its last.
    #for head in range([heads // kv_heads, 4] | min)
    sums[{{head}}] = joined(thread, sums[{{head}}], quad, PAGE_TOKENS);
    if thread.index < QUADS {
        set_partials((heads[{{head}}] * SPLITS + split) * QUADS + quad, sums[{{head}}]);
    }
    if thread.index == 0u {
        set_softmax(heads[{{head}}] * SPLITS + split, vec2f(peaks[{{head}}], masses[{{head}}]));
    }
    #endfor
}
