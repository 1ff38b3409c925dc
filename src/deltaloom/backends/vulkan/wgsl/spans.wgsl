// The one generator of readers for matrices, whose layout `panels.py` describes. Whatever its type, a matrix gives
// spans of one row: 8 floats, or 32 signed codes in which a weight is `scale * step * code - minimum`.

#if quantised
struct Span {
    low: vec4u,
    high: vec4u,
    steps: vec2i,  // Of the low half and the high one, as are the minimums.
    scale: f32,
    minimums: vec2f,
}

fn field(words: vec4u, shift: u32, mask: u32) -> vec4u {
    return words >> vec4u(shift) & vec4u(mask * 0x01010101u);
}

// Takes `zero` from each byte.
fn centred(words: vec4u, zero: u32) -> vec4u {
    return (words + (128u - zero) * 0x01010101u) ^ vec4u(0x80808080u);
}

// Each of 16 bits as that bit of a byte.
fn spread(bits: u32, bit: u32) -> vec4u {
    return field((vec4u(bits) >> vec4u(0u, 4u, 8u, 12u) & vec4u(15u)) * 0x00204081u, 0u, 1u) << vec4u(bit);
}

// A span's two among 16 signed bytes.
fn two_steps(bytes: vec4u, span: u32) -> vec2i {
    return vec2i(signed_bytes(bytes[span / 2u] >> (span % 2u * 16u)).xy);
}

// A K-quant's header has two units, then 6 bits of scale and of minimum for each span: four of each whole, and the
// others' bits in the gaps.
fn with_minimum(low: vec4u, high: vec4u, header: vec4u, span: u32) -> Span {
    let bytes = header.yzw >> vec3u(span % 4u * 8u) & vec3u(255u);
    let pieced = vec2u(bytes.z & 15u, bytes.z >> 4u) | (bytes.xy >> vec2u(6u) << vec2u(4u));
    let levels = unpack2x16float(header.x) * vec2f(select(bytes.xy & vec2u(63u), pieced, span >= 4u));
    return Span(low, high, vec2i(1), levels.x, vec2f(levels.y));
}

// Takes the minimums' share from a product with codes that have this sum and this high half.
fn less_minimums(product: f32, span: Span, sum: f32, high: vec4u) -> f32 {
    #set minimums = matrices | map("last") | map(attribute="minimums") | max
    #if minimums == 2
    var high_sum = 0;
    #for index in range(4)
    high_sum += dot4I8Packed(high[{{index}}], 0x01010101u);
    #endfor
    return fma(span.minimums.x - span.minimums.y, f32(high_sum), fma(-span.minimums.x, sum, product));
    #else
    return {{"fma(-span.minimums.x, sum, product)" if minimums else "product"}};
    #endif
}

// Each byte of `b` where that bit of the index's byte is set, and of `a` elsewhere.
fn choose(a: vec4u, b: vec4u, indices: vec4u, bit: u32) -> vec4u {
    return a ^ ((a ^ b) & (field(indices, bit, 1u) * 255u));
}

// WGSL cannot shuffle bytes, so each bit of the indices halves the candidates.
#macro looked_up(levels, indices)
#if levels | length == 1
vec4u({{levels[0] % 256 * 0x01010101}}u)
#- else
#set middle = levels | length // 2
choose({{looked_up(levels[:middle], indices)}}, {{looked_up(levels[middle:], indices)}}, {{indices}}, {{middle.bit_length() - 1}}u)
#- endif
#- endmacro
#else
struct Span {
    low: vec4f,
    high: vec4f,
}

fn from_f16(words: vec2u) -> vec4f {
    return vec4f(unpack2x16float(words.x), unpack2x16float(words.y));
}

fn from_bf16(words: vec2u) -> vec4f {
    return bitcast<vec4f>(words.xxyy << vec4u(16u, 0u, 16u, 0u) & vec4u(0xffff0000u));
}
#endif

const SPANS = (DEPTH + SPAN - 1u) / SPAN;

#for port, layout in matrices
{{ read(port, "vec4u") }}
#macro vector(index)
{{port}}(record + ({{index}}) * PANEL + lane)
#- endmacro
#macro half(index)
({{port}}(record + {{layout.vectors}}u * PANEL + (u32({{index}}) * PANEL + lane) / 8u)[lane / 2u % 4u] >> (lane % 2u * 16u) & 0xffffu)
#- endmacro
#macro unit(index)
unpack2x16float({{half(index)}}).x
#- endmacro

#if layout.levels
fn {{port}}_levels(indices: vec4u) -> vec4u {
    return {{looked_up(layout.levels, "indices")}};
}
#endif

fn {{port}}_span(row: u32, index: u32) -> Span {
    let lane = row % PANEL;
    let record = (row / PANEL * SPANS + index) / {{layout.spans}}u * {{layout.record_bytes // 16}}u;
    let span = index % {{layout.spans}}u;
    #set name = layout.dtype.name
    #if name == "F32"
    return Span(bitcast<vec4f>({{vector("0u")}}), bitcast<vec4f>({{vector("1u")}}));
    #elif not quantised
    let words = {{vector("0u")}};
    return Span(from_{{name | lower}}(words.xy), from_{{name | lower}}(words.zw));
    #elif name == "Q8_0"
    return Span({{vector("0u")}}, {{vector("1u")}}, vec2i(1), {{unit(0)}}, vec2f());
    #elif name in ("Q4_0", "Q5_0", "Q4_1", "Q5_1")
    let nibbles = {{vector("0u")}};
    #for codes in ("low", "high")
    var {{codes}} = field(nibbles, {{4 * loop.index0}}u, 15u);
    #if name in ("Q5_0", "Q5_1")
    {{codes}} |= spread({{half(layout.minimums + loop.index)}}, 4u);
    #endif
    #endfor
    #if layout.minimums
    return Span(low, high, vec2i(1), {{unit(0)}}, vec2f(-{{unit(1)}}));
    #else
    #set zero = "8u" if name == "Q4_0" else "16u"
    return Span(centred(low, {{zero}}), centred(high, {{zero}}), vec2i(1), {{unit(0)}}, vec2f());
    #endif
    #elif name in ("IQ4_NL", "IQ4_XS", "MXFP4")
    let nibbles = {{vector("span")}};
    let low = {{port}}_levels(nibbles);
    let high = {{port}}_levels(nibbles >> vec4u(4u));
    #if name == "MXFP4"
    let scale = bitcast<f32>((max({{half(0)}}, 1u) - 1u) << 23u);  // 2 ** (exponent - 128), or zero for a subnormal.
    #elif name == "IQ4_XS"
    let step = ({{half("2u + span / 4u")}} >> (span % 4u * 4u) & 15u) | (({{half(1)}} >> (span * 2u) & 3u) << 4u);
    let scale = {{unit(0)}} * f32(i32(step) - 32);
    #else
    let scale = {{unit(0)}};
    #endif
    return Span(low, high, vec2i(1), scale, vec2f());
    #elif name == "Q2_K"
    #for codes in ("low", "high")
    let {{codes}} = field({{vector("span / 4u * 2u + %du" % loop.index)}}, span % 4u * 2u, 3u);
    #endfor
    let bytes = vec2u({{vector("0u")}}[span / 2u] >> (span % 2u * 16u)) >> vec2u(0u, 8u);
    return Span(low, high, vec2i(bytes & vec2u(15u)), {{unit(0)}}, {{unit(1)}} * vec2f(bytes >> vec2u(4u) & vec2u(15u)));
    #elif name == "Q3_K"
    #for codes in ("low", "high")
    var {{codes}} = field({{vector("span / 4u * 2u + %du" % (2 + loop.index0))}}, span % 4u * 2u, 3u);
    {{codes}} |= field({{vector("%du" % loop.index0)}}, span, 1u) << vec4u(2u);
    #endfor
    let nibbles = vec2u({{half("span % 4u")}} >> (span / 4u * 4u)) >> vec2u(0u, 8u) & vec2u(15u);
    let tops = vec2u({{half("4u + span % 2u")}} >> (span / 2u * 2u)) >> vec2u(0u, 8u) & vec2u(3u);
    return Span(centred(low, 4u), centred(high, 4u), vec2i(nibbles | (tops << vec2u(4u))) - 32, {{unit(6)}}, vec2f());
    #elif name in ("Q4_K", "Q5_K")
    #for codes in ("low", "high")
    var {{codes}} = field({{vector("%du + span / 2u * 2u" % (layout.vectors - 8 + loop.index0))}}, span % 2u * 4u, 15u);
    #if name == "Q5_K"
    {{codes}} |= field({{vector("%du" % loop.index)}}, span, 1u) << vec4u(4u);
    #endif
    #endfor
    return with_minimum(low, high, {{vector("0u")}}, span);
    #elif name == "Q6_K"
    #for codes in ("low", "high")
    var {{codes}} = field({{vector("span / 4u * 4u + span %% 2u * 2u + %du" % loop.index0)}}, span / 2u % 2u * 4u, 15u);
    {{codes}} |= field({{vector("span / 4u * 2u + %du" % (8 + loop.index0))}}, span % 4u * 2u, 3u) << vec4u(4u);
    #endfor
    return Span(centred(low, 32u), centred(high, 32u), two_steps({{vector("12u")}}, span), {{unit(0)}}, vec2f());
    #elif name.endswith("_FLAT")
    var low = vec4u();
    var high = vec4u();
    #for bit in range(layout.vectors // 2)
    let plane{{bit}} = {{vector("span / 4u + %du" % (2 * bit))}}[span % 4u];
    low |= spread(plane{{bit}}, {{bit}}u);
    high |= spread(plane{{bit}} >> 16u, {{bit}}u);
    #endfor
    let steps = two_steps({{vector("%du" % (layout.vectors - 1))}}, span);
    return Span({{port}}_levels(low), {{port}}_levels(high), steps, {{unit(0)}} * FLAT_STEP, vec2f());
    #endif
}
#endfor
