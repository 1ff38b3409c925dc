// What WGSL's own functions do not promise: accuracy over the whole range, one rounding, and that NaN is passed on.

const MAGNITUDE = 0x7fffffffu;  // As integers, magnitudes keep their order, and NaN is the largest.
const INFINITY = 0x7f800000u;

// A compiler may assume that no float is NaN, so this looks at the bits.
fn is_nan(value: f32) -> bool {
    return (bitcast<u32>(value) & MAGNITUDE) > INFINITY;
}

// Results too small to be normal are zero.
fn exact_exp(value: f32) -> f32 {
    let held = clamp(value, -87.3, 88.0);
    let twos = round(held * 1.442695041);
    // ln 2 is 355 / 512 less a little. The first product is of integers, or Mesa would join the two parts again.
    let rest = fma(twos, 2.12194440e-4, held - f32(i32(twos) * 355) / 512.0);
    var series = 1.0 / 5040.0;
    #for divisor in (720, 120, 24, 6, 2, 1, 1)
    series = fma(series, rest, 1.0 / {{divisor}}.0);
    #endfor
    let result = select(series * bitcast<f32>((i32(twos) + 127) << 23u), 0.0, value < -87.3);
    return select(result, value, is_nan(value));
}

// From -0.5 to 1, by the series of artanh.
fn log1p(value: f32) -> f32 {
    let ratio = value / (1.0 + 0.5 * value);
    var series = 0.0;
    #for divisor in range(17, 0, -2)
    series = fma(series, 0.25 * ratio * ratio, 1.0 / {{divisor}}.0);
    #endfor
    return ratio * series;
}

fn sigmoid(value: f32) -> f32 {
    let small = exact_exp(-abs(value));
    return select(small, 1.0, value >= 0.0) / (1.0 + small);
}

fn silu(value: f32) -> f32 {
    return value * sigmoid(value);
}

fn softplus(value: f32) -> f32 {
    return max(value, 0.0) + log1p(exact_exp(-abs(value)));
}

fn rms_factor(squares: f32, count: u32, eps: f32) -> f32 {
    return inverseSqrt(fma(squares, 1.0 / f32(count), eps));
}

fn l2_normed(value: f32, squares: f32, scale: f32) -> f32 {
    return value * (inverseSqrt(squares + L2_NORM_EPS) * scale);
}

// The cosine and sine of up to 2^24 radians. The angle becomes 32 bits of a turn, so whole turns wrap away exactly.
fn cos_sin(product: f32) -> vec2f {
    // The shift gives 0, which no compiler can know. So none can fuse the caller's product into `angle - whole`.
    let angle = bitcast<f32>(bitcast<u32>(product) ^ (counts.rows >> 31u));
    let whole = floor(angle);
    let turn = u32(whole) * 683565275u + u32(whole * 0.5764316) + u32((angle - whole) * 683565275.58);
    let quarter = (turn + (1u << 29u)) >> 30u;
    let rest = f32(bitcast<i32>(turn - (quarter << 30u))) * 1.462918079e-9;
    var series = vec2f(1.0);
    #for order in (7, 5, 3, 1)
    series = 1.0 - series * (rest * rest) * vec2f(1.0 / {{order * (order + 1)}}.0, 1.0 / {{(order + 1) * (order + 2)}}.0);
    #endfor
    let near = series * vec2f(1.0, rest);
    return select(near, vec2f(-near.y, near.x), quarter % 2u == 1u) * select(1.0, -1.0, quarter >= 2u);
}

// The nearest f16, for a value in its range. `pack2x16float` may round either way.
fn half_bits(value: f32) -> u32 {
    let size = bitcast<u32>(value) & MAGNITUDE;
    let normal = (size - 0x38000000u + 0xfffu + (size >> 13u & 1u)) >> 13u;
    let bits = select(normal, u32(round(abs(value) * 16777216.0)), size < 0x38800000u);
    return select(bits | (bitcast<u32>(value) >> 16u & 0x8000u), 0x7e00u, size > INFINITY);
}

fn signed_bytes(word: u32) -> vec4f {
    return vec4f(bitcast<vec4i>(vec4u(word) << vec4u(24u, 16u, 8u, 0u)) >> vec4u(24u));
}

fn packed_bytes(codes: vec4f) -> u32 {
    let bytes = (bitcast<vec4u>(vec4i(codes)) & vec4u(255u)) << vec4u(0u, 8u, 16u, 24u);
    return bytes.x | bytes.y | bytes.z | bytes.w;
}
