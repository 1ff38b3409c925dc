// Moves the keys of tentative rows to their stash. `delta.wgsl` says why it cannot.

#include "carry.wgsl"
{{ read("used_keys", "f32") }}
{{ write("key_stash", "f32") }}

const KEYS = KEY_HEADS * KEY_DIM;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) at: vec3u) {
    let share = share_of(at.y);
    for (var index = 0u; index < share.rows && share.tentative && at.x < KEYS; index++) {
        set_key_stash((share.first_logged + index) * KEYS + at.x, used_keys((share.first_row + index) * KEYS + at.x));
    }
}
