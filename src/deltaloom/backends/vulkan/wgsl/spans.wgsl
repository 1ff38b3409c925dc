// The readers of matrices, whose layout `panels.py` describes. Whatever its type, a matrix gives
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

// Each of the lowest 16 bits as a byte.
fn spread(bits: u32) -> vec4u {
    return field((vec4u(bits) >> vec4u(0u, 4u, 8u, 12u) & vec4u(15u)) * 0x00204081u, 0u, 1u);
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

#for port, panels in matrices
{{ read(port, "vec4u") }}
#macro vector(index)
{{port}}(record + ({{index}}) * PANEL + lane)
#- endmacro

#if quantised
// In the low 16 bits.
fn {{port}}_half(record: u32, lane: u32, index: u32) -> u32 {
    return {{port}}(record + {{panels.vectors}}u * PANEL + (index * PANEL + lane) / 8u)[lane / 2u % 4u] >> (lane % 2u * 16u);
}

#if panels.dtype.layout.codes.levels
fn {{port}}_levels(indices: vec4u) -> vec4u {
    return {{looked_up(panels.dtype.layout.codes.levels, "indices")}};
}
#endif
#endif

fn {{port}}_span(row: u32, index: u32) -> Span {
    let lane = row % PANEL;
    let record = (row / PANEL * SPANS + index) / {{panels.spans}}u * {{panels.record_bytes // 16}}u;
    let span = index % {{panels.spans}}u;
    #set name = panels.dtype.name
    #if quantised
    {{span_reader(port, panels)}}
    #elif name == "F32"
    return Span(bitcast<vec4f>({{vector("0u")}}), bitcast<vec4f>({{vector("1u")}}));
    #else
    let words = {{vector("0u")}};
    return Span(from_{{name | lower}}(words.xy), from_{{name | lower}}(words.zw));
    #endif
}
#endfor
