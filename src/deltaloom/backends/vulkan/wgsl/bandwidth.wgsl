// Reads all of x and does next to nothing with it: the yardstick of `deltaloom profile`.

{{ read("x", "vec4u") }}
{{ write("y", "vec4u") }}

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) group: vec3u) {
    var seen = vec4u();
    #for load in range(loads)
    seen |= x((group.x * LOADS + {{load}}u) * THREADS + thread);
    #endfor
    if any(seen != vec4u()) {
        set_y(0u, seen);
    }
}
