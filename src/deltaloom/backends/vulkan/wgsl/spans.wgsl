// The one generator of readers for matrices, whose layout `panels.py` describes. Whatever its type, a matrix gives
// spans of one row: 8 floats, or 32 signed codes in which a weight is `scale * step * code - minimum`.

#if quantised
struct Span {
    low: vec4u,
    high: vec4u,
    steps: vec2i,  // Of the low half and the high one.
    scale: f32,
    minimum: f32,
}

fn field(words: vec4u, shift: u32, mask: u32) -> vec4u {
    return words >> vec4u(shift) & vec4u(mask * 0x01010101u);
}

// Takes `zero` from each byte.
fn centred(words: vec4u, zero: u32) -> vec4u {
    return (words + (128u - zero) * 0x01010101u) ^ vec4u(0x80808080u);
}

// Each of 16 bits as the fifth bit of a byte.
fn fifths(bits: u32) -> vec4u {
    return field((vec4u(bits) >> vec4u(0u, 4u, 8u, 12u) & vec4u(15u)) * 0x00204081u, 0u, 1u) << vec4u(4u);
}

// A K-quant's header has two units, then 6 bits of scale and of minimum for each span: four of each whole, and the
// others' bits in the gaps.
fn with_minimum(low: vec4u, high: vec4u, header: vec4u, span: u32) -> Span {
    let bytes = header.yzw >> vec3u(span % 4u * 8u) & vec3u(255u);
    let pieced = vec2u(bytes.z & 15u, bytes.z >> 4u) | (bytes.xy >> vec2u(6u) << vec2u(4u));
    let levels = unpack2x16float(header.x) * vec2f(select(bytes.xy & vec2u(63u), pieced, span >= 4u));
    return Span(low, high, vec2i(1), levels.x, levels.y);
}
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
({{port}}(record + {{layout.vectors}}u * PANEL + ({{index}}u * PANEL + lane) / 8u)[lane / 2u % 4u] >> (lane % 2u * 16u) & 0xffffu)
#- endmacro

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
    return Span({{vector("0u")}}, {{vector("1u")}}, vec2i(1), unpack2x16float({{half(0)}}).x, 0.0);
    #elif name in ("Q4_0", "Q5_0")
    let nibbles = {{vector("0u")}};
    #if name == "Q4_0"
    let low = centred(field(nibbles, 0u, 15u), 8u);
    let high = centred(field(nibbles, 4u, 15u), 8u);
    #else
    let low = centred(field(nibbles, 0u, 15u) | fifths({{half(1)}}), 16u);
    let high = centred(field(nibbles, 4u, 15u) | fifths({{half(2)}}), 16u);
    #endif
    return Span(low, high, vec2i(1), unpack2x16float({{half(0)}}).x, 0.0);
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
    let steps = vec2i(signed_bytes({{vector("12u")}}[span / 2u] >> (span % 2u * 16u)).xy);
    return Span(centred(low, 32u), centred(high, 32u), steps, unpack2x16float({{half(0)}}).x, 0.0);
    #endif
}
#endfor
