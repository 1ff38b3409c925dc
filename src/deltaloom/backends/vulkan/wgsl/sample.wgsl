// Draws a token for one row of logits, as `plan.kernels.SAMPLE` says. Nothing is sorted: a filter is a floor on the
// logits, which a search finds two bits at a time.
//
// A thread has every THREADS-th token, and lists those that are still in the running in its own entries of
// `candidates`. With top-k the lists are nearly empty, so the vocabulary is passed over just three times. With top-p
// alone, they leave out tokens so light that all of them together cannot reach into the nucleus.

#include "reduce.wgsl"
#for port in ("logits", "draw_levels")
{{ read(port, "f32") }}
#endfor
#for port in ("draw_counts", "edit_tokens", "masks")
{{ read(port, "u32") }}
#endfor
{{ read("edit_amounts", "vec2f") }}
{{ write("candidates", "vec2u") }}
{{ write("y", "u32") }}
{{ write("token_logits", "f32") }}

const SIGN = ~MAGNITUDE;
const LEAST_RANK = ~(SIGN | INFINITY) + 1u;  // Of the finite floats.

var<workgroup> top_rank: array<atomic<u32>, 2>;
var<workgroup> top_token: array<atomic<u32>, 2>;

var<private> own_first: u32;
var<private> own_end: u32;
var<private> peak: u32;
var<private> temperature: f32;

// An integer in the order of the floats. NaN is the highest, so that the host gets to see it.
fn rank_of(bits: u32) -> u32 {
    return select(select(bits | SIGN, ~bits, bits > SIGN), ~0u, (bits & MAGNITUDE) > INFINITY);
}

fn value_of(rank: u32) -> f32 {
    return bitcast<f32>(select(~rank, rank & MAGNITUDE, rank >= SIGN));
}

fn weight_of(rank: u32) -> f32 {
    return select(exp(max((value_of(rank) - value_of(peak)) / temperature, -200.0)), 1.0, rank == peak);
}

// Of each thread's rank and token, the highest rank, and the lowest token that has it.
fn winner(own: vec2u, contest: u32) -> vec2u {
    atomicMax(&top_rank[contest], own.x);
    workgroupBarrier();
    let rank = atomicLoad(&top_rank[contest]);
    atomicMax(&top_token[contest], select(0u, ~own.y, own.x == rank));
    workgroupBarrier();
    return vec2u(rank, ~atomicLoad(&top_token[contest]));
}

// For each of four floors, the number or the weight of the candidates that reach it. `extra` is one more rank.
fn reaching(thread: Thread, floors: vec4u, weighed: bool, extra: u32) -> vec4f {
    var sums = vec4f(vec4u(extra) >= floors);
    for (var at = own_first; at < own_end; at += THREADS) {
        let rank = candidates(at).x;
        sums += select(vec4f(), vec4f(select(1.0, weight_of(rank), weighed)), vec4u(rank) >= floors);
    }
    return total(thread, sums);
}

// The highest floor that leaves at least `goal`.
fn floor_for(thread: Thread, goal: f32, weighed: bool, extra: u32) -> u32 {
    var found = 0u;
    for (var shift = 30; shift >= 0; shift -= 2) {
        let enough = vec4u(reaching(thread, found + (vec4u(1u, 2u, 3u, 3u) << vec4u(u32(shift))), weighed, extra) >= vec4f(goal));
        found += (enough.x + enough.y + enough.z) << u32(shift);
    }
    return clamp(found, LEAST_RANK, peak);
}

fn mixed(word: u32) -> u32 {
    let first = (word ^ (word >> 16u)) * 0x85ebca6bu;
    let second = (first ^ (first >> 13u)) * 0xc2b2ae35u;
    return second ^ (second >> 16u);
}

// As `reference.sampling.noise`. Each half of the range is measured from its own end, where f32 is fine enough.
fn noise(token: u32, keys: vec2u) -> f32 {
    let bits = mixed(mixed(token ^ keys.x) + keys.y);
    let fraction = (f32(min(bits, ~bits)) + 0.5) / 4294967296.0;
    return -select(log(fraction), log1p(-fraction), bits < SIGN);
}

fn setting(row: u32, column: u32) -> u32 {
    return draw_counts(row * (MASKED + 1u) + column);
}

fn level(row: u32, column: u32) -> f32 {
    return draw_levels(row * (MIN_P + 1u) + column);
}

fn drawn(thread: Thread, row: u32, own_rank: u32) -> u32 {
    let top_k = setting(row, TOP_K);
    var lowest = LEAST_RANK;
    if top_k > 0u {  // The k-th best of the threads' best is no higher than the k-th best of all.
        lowest = floor_for(thread, f32(top_k), false, own_rank);
    }
    let too_light = select(0.5 * (1.0 - level(row, TOP_P)) / f32(VOCAB), 0.0, top_k > 0u);
    var left_out = 0.0;
    for (var at = own_first; at < (row + 1u) * VOCAB; at += THREADS) {
        let rank = rank_of(candidates(at).x);
        if rank < lowest {
            continue;
        }
        if too_light > 0.0 && weight_of(rank) < too_light {
            left_out += weight_of(rank);
        } else {
            set_candidates(own_end, vec2u(rank, at - row * VOCAB));
            own_end += THREADS;
        }
    }
    if top_k > 0u {
        lowest = floor_for(thread, f32(top_k), false, 0u);
    }
    if level(row, TOP_P) < 1.0 {
        let mass = reaching(thread, vec4u(lowest), true, 0u).x + total(thread, vec4f(left_out)).x;
        lowest = max(lowest, floor_for(thread, level(row, TOP_P) * mass, true, 0u));
    }

    let first_key = mixed(mixed(setting(row, SEED_LOW) + 0x9e3779b9u) ^ setting(row, POSITION));
    let keys = vec2u(first_key, mixed(mixed(setting(row, SEED_HIGH) ^ first_key) + setting(row, POSITION)));
    var best = vec2u();
    for (var at = own_first; at < own_end; at += THREADS) {
        let candidate = candidates(at);
        let weight = weight_of(candidate.x);
        let rank = rank_of(bitcast<u32>(weight / noise(candidate.y, keys)));
        if candidate.x >= lowest && weight >= level(row, MIN_P) && rank > best.x {
            best = vec2u(rank, candidate.y);
        }
    }
    return winner(best, 1u).y;
}

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
    let row = thread.group.x;
    let start = row * VOCAB;
    atomicStore(&top_rank[thread.index % 2u], 0u);  // wgpu-native does not clear them, though WGSL says that it must.
    atomicStore(&top_token[thread.index % 2u], 0u);
    let masked = setting(row, MASKED) != 0u;
    for (var token = thread.index; token < VOCAB; token += THREADS) {
        let allowed = !masked || (masks(row * MASK_WORDS + token / 32u) >> (token % 32u) & 1u) == 1u;
        set_candidates(start + token, vec2u(select(SIGN | INFINITY, bitcast<u32>(logits(start + token)), allowed), 0u));
    }
    storageBarrier();
    for (var edit = start + thread.index; edit < start + setting(row, EDIT_COUNT); edit += THREADS) {
        let at = start + edit_tokens(edit);
        let logit = bitcast<f32>(candidates(at).x);
        let amounts = edit_amounts(edit);
        set_candidates(at, vec2u(bitcast<u32>(select(logit * amounts.x, logit / amounts.x, logit > 0.0) + amounts.y), 0u));
    }
    storageBarrier();
    workgroupBarrier();

    var own = vec2u();
    for (var token = thread.index; token < VOCAB; token += THREADS) {
        let rank = rank_of(candidates(start + token).x);
        own = select(own, vec2u(rank, token), rank > own.x);
    }
    var best = winner(own, 0u);
    own_first = start + thread.index;
    own_end = own_first;
    peak = best.x;
    temperature = level(row, TEMPERATURE);
    if temperature > 0.0 && peak >= LEAST_RANK && peak < (SIGN | INFINITY) {
        best.y = drawn(thread, row, own.x);
    }
    if thread.index == 0u {
        set_y(row, best.y);
        set_token_logits(row, logits(start + best.y));
    }
}
