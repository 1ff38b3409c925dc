// The causal convolution and SiLU if there is a weight, or else the delay. A thread has one channel of one sequence,
// and its window in registers.

#include "carry.wgsl"
{{ read("x", "f32") }}
{{ read("weight", "f32") }}
{{ write("window", "f32") }}
{{ write("window_stash", "f32") }}
{{ write("y", "f32") }}

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) at: vec3u) {
    let channel = at.x;
    if channel >= CHANNELS {
        return;
    }
    let share = share_of(at.y);
    let oldest = share.slot * HISTORY * CHANNELS + channel * CHANNEL_STRIDE;
    #for age in range(history)
    var past{{age}} = select(window(oldest + {{age}}u * TIME_STRIDE), 0.0, share.fresh);
    #endfor
    #for tap in range(taps)
    let tap{{tap}} = weight(channel * TAPS + {{tap}}u);
    #endfor

    for (var leg = 0; leg < 2; leg++) {
        let new_rows = leg == 1;
        for (var index = 0u; index < leg_rows(share, new_rows); index++) {
            var past{{history}} = 0.0;
            if new_rows {
                let element = (share.first_row + index) * CHANNELS + channel;
                past{{history}} = x(element);
                #if taps
                var sum = 0.0;
                #for tap in range(taps)
                sum = fma(past{{history + 1 - taps + tap}}, tap{{tap}}, sum);
                #endfor
                set_y(element, silu(sum));
                #else
                set_y(element, past0);
                #endif
            }
            #if "window_stash" in ports
            if !new_rows {
                past{{history}} = window_stash((share.first_pending + index) * CHANNELS + channel);
            } else if share.tentative {
                set_window_stash((share.first_logged + index) * CHANNELS + channel, past{{history}});
            }
            #endif
            #for age in range(history)
            past{{age}} = past{{age + 1}};
            #endfor
        }
        if stores_after(share, new_rows) {
            #for age in range(history)
            set_window(oldest + {{age}}u * TIME_STRIDE, past{{age}});
            #endfor
        }
    }
}
