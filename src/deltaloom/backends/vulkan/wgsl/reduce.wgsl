// Four sums or maxima at once over a workgroup of THREADS, in an order that only the pipeline decides.
// Every thread must call, and every thread gets the result.

struct Thread {
    @builtin(local_invocation_index) index: u32,
    @builtin(workgroup_id) group: vec3u,
    #if subgroups
    @builtin(subgroup_id) subgroup: u32,
    @builtin(num_subgroups) subgroups: u32,
    #endif
}

var<workgroup> shares: array<vec4f, THREADS>;

fn plus(left: vec4f, right: vec4f) -> vec4f {
    return left + right;
}

#for name, combine, across in (("total", "plus", "subgroupAdd"), ("largest", "max", "subgroupMax"))
fn {{name}}(thread: Thread, value: vec4f) -> vec4f {
    workgroupBarrier();  // Frees `shares`, and rejoins a subgroup that a branch has split, which Metal does not promise.
    #if subgroups
    shares[thread.subgroup] = {{across}}(value);
    workgroupBarrier();
    var result = shares[0];
    for (var other = 1u; other < thread.subgroups; other++) {
        result = {{combine}}(result, shares[other]);
    }
    #else
    shares[thread.index] = value;
    workgroupBarrier();
    for (var gap = 1u; gap < THREADS; gap *= 2u) {
        if thread.index % (2u * gap) == 0u && thread.index + gap < THREADS {
            shares[thread.index] = {{combine}}(shares[thread.index], shares[thread.index + gap]);
        }
        workgroupBarrier();
    }
    let result = shares[0];
    #endif
    return result;
}
#endfor
