// The last dispatch of every run. The host trusts a run's results only if it finds the run's number here.

{{ write("stamp", "u32") }}

@compute @workgroup_size(1)
fn main() {
    set_stamp(0u, counts.run);
}
