// Products of one input with several matrices, for a tile of TILE_ROWS rows and TILE_PANELS panels.
//
// A thread has one lane of the panels, and one of SLICES slices of the depth: every SLICES-th span. It sums its
// spans in order, and then the slices are added in order. No tile size changes that, so none changes a bit.
//
// The workgroup stages its input a slab at a time, a span for each thread, in int8 if the matrices are quantised.
// An RMS norm's weight is applied there. Its factor is common to a row, so that waits for the end.
//
// With `routes`, the matrices are stacked experts and the rows are routes. Each route has a workgroup, since only the
// device knows where an expert's routes start, and those that do not start a tile end at once.

#include "spans.wgsl"
{{ read("x", "vec4f" if depth % span == 0 else "f32") }}
{{ read("norm", "vec4f" if depth % span == 0 else "f32") }}
{{ read("residual", "f32") }}
{{ read("shortlist", "u32") }}
{{ read("routes", "u32") }}
#for part in parts
{{ write("y%d" % loop.index0, "f32") }}
#endfor
{{ read("low", "f32") }}
{{ read("adapters", "u32") }}

const THREADS = PANEL * SLICES;
const SLAB = THREADS / TILE_ROWS;

struct Piece {
    #if quantised
    low: vec4u,
    high: vec4u,
    unit: f32,
    sum: f32,
    #else
    low: vec4f,
    high: vec4f,
    #endif
    squares: f32,
}

var<private> expert: u32;
var<workgroup> staged: array<Piece, THREADS>;
var<workgroup> partials: array<f32, THREADS * TILE_PANELS>;
var<workgroup> partial_squares: array<f32, THREADS>;

#for port in ("x", "norm") if port in ports
fn four_of_{{port}}(row: u32, column: u32) -> vec4f {
    #if depth % span == 0
    return {{port}}((row * DEPTH + column) / 4u);
    #else
    var values = vec4f();
    for (var index = 0u; index < 4u && column + index < DEPTH; index++) {
        values[index] = {{port}}(row * DEPTH + column + index);
    }
    return values;
    #endif
}
#endfor

fn piece_of(row: u32, span: u32) -> Piece {
    var squares = vec4f();
    #for index in range(span // 4)
    var four{{index}} = four_of_x(row, span * SPAN + {{4 * index}}u);
    #if "norm" in ports
    squares = fma(four{{index}}, four{{index}}, squares);
    four{{index}} *= four_of_norm(0u, span * SPAN + {{4 * index}}u);
    #endif
    #endfor
    let all_squares = (squares.x + squares.y) + (squares.z + squares.w);
    #if quantised
    var peaks = vec4u();
    #for index in range(8)
    peaks = max(peaks, bitcast<vec4u>(four{{index}}) & vec4u(MAGNITUDE));
    #endfor
    let peak = bitcast<f32>(max(max(peaks.x, peaks.y), max(peaks.z, peaks.w)));
    let inverse = select(0.0, 127.0 / peak, peak > 1e-30);  // Any less would overflow.
    var piece = Piece(vec4u(), vec4u(), peak * (1.0 / 127.0), 0.0, all_squares);
    var sums = vec4f();
    #for index in range(8)
    four{{index}} = round(four{{index}} * inverse);
    sums += four{{index}};
    piece.{{"high" if index > 3 else "low"}}[{{index % 4}}] = packed_bytes(four{{index}});
    #endfor
    piece.sum = sums.x + sums.y + sums.z + sums.w;
    return piece;
    #else
    return Piece(four0, four1, all_squares);
    #endif
}

// Every multiply-add is spelt out, so that a compiler has no choice to make anew for each tile.
fn added(sum: f32, span: Span, piece: Piece) -> f32 {
    #if quantised
    #for half in ("low", "high")
    var {{half}} = 0;
    #for index in range(4)
    {{half}} += dot4I8Packed(span.{{half}}[{{index}}], piece.{{half}}[{{index}}]);
    #endfor
    #endfor
    let scaled = span.scale * f32(low * span.steps.x + high * span.steps.y);
    return fma(piece.unit, less_minimums(scaled, span, piece.sum, piece.high), sum);
    #else
    var result = sum;
    #for index in range(8)
    #set at = "%s[%d]" % ("high" if index > 3 else "low", index % 4)
    result = fma(span.{{at}}, piece.{{at}}, result);
    #endfor
    return result;
    #endif
}

// Which row of a matrix gives a column of results.
fn listed(column: u32, width: u32) -> u32 {
    return {{"expert * width + " if "routes" in ports}}{{"shortlist" if "shortlist" in ports}}(min(column, width - 1u));
}

// For one of the tile's panels. A gated product has its two matrices in alternate panels.
fn span_of(tile: u32, panel: u32, lane: u32, span: u32) -> Span {
    #for part in parts
    #set row = "listed(((tile - %du) * OUTPUT_PANELS + panel / %du) * PANEL + lane, %du)" % (part.first_tile, 1 + gated, part.width)
    #if gated
    if panel % 2u == 1u {
        return gate_span({{row}}, span);
    }
    #endif
    #if loop.last
    return weight{{loop.index0}}_span({{row}}, span);
    #else
    if tile < {{loop.nextitem.first_tile}}u {
        return weight{{loop.index0}}_span({{row}}, span);
    }
    #endif
    #endfor
}

// A column of a matrix's product, plus what the row's adapter adds to it.
#for matrix, _ in matrices if matrix + "_up" in ports
#set part = parts[0 if matrix == "gate" else matrix[6:] | int]
{{ read(matrix + "_up", "u32") }}
{{ read(matrix + "_places", "u32") }}
fn {{matrix}}_adapted(product: f32, tile: u32, column_of_tile: u32, row: u32) -> f32 {
    let column = (tile - {{part.first_tile}}u) * OUTPUT_PANELS * PANEL + column_of_tile;
    let place = adapters(row) * (LORA_COLUMN + 1u);
    let rank = select(0u, {{matrix}}_places(place + LORA_RANK), tile >= {{part.first_tile}}u && column < {{part.width}}u);
    let first = row * LOW_WIDTH + {{matrix}}_places(place + LORA_COLUMN);
    var sum = product;
    for (var index = 0u; index < rank; index++) {
        let element = ({{matrix}}_places(place + LORA_START) + index) * {{part.width}}u + column;
        sum = fma(low(first + index), unpack2x16float({{matrix}}_up(element / 2u))[element % 2u], sum);
    }
    return sum;
}
#endfor

fn finish(tile: u32, panel: u32, lane: u32, tile_row: u32, row: u32) {
    var sums = vec3f();  // The product, its gate, and the row's squares.
    for (var slice = 0u; slice < SLICES; slice++) {
        let at = (slice * TILE_PANELS + panel * {{1 + gated}}u) * PANEL + lane;
        sums += vec3f(partials[at], partials[at + {{gated | int}}u * PANEL], partial_squares[slice * PANEL + tile_row]);
    }
    #if "norm" in ports
    sums *= rms_factor(sums.z, DEPTH, EPS);
    #endif
    #for matrix, _ in matrices if matrix + "_up" in ports
    #set sum = "sums.y" if matrix == "gate" else "sums.x"
    {{sum}} = {{matrix}}_adapted({{sum}}, tile, panel * PANEL + lane, row);
    #endfor
    let value = sums.x{{" * silu(sums.y)" if gated}};
    #for part in parts
    if tile >= {{part.first_tile}}u {
        let column = ((tile - {{part.first_tile}}u) * OUTPUT_PANELS + panel) * PANEL + lane;
        if column < {{part.width}}u {
            let at = row * {{part.stride}}u + {{"shortlist" if "shortlist" in ports}}(column);
            set_y{{loop.index0}}(at, value{{" + residual(at)" if "residual" in ports}});
        }
    }
    #endfor
}

// Neighbouring workgroups have the same panels, so that all but one find them in the cache.
@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) group: vec3u) {
    let lane = thread % PANEL;
    let slice = thread / PANEL;
    #if "routes" in ports
    let first_row = group.x;
    if (first_row - routes(first_row * ROUTE_COLUMNS + FIRST)) % TILE_ROWS != 0u {
        return;
    }
    let rows = min(TILE_ROWS, routes(first_row * ROUTE_COLUMNS + END) - first_row);
    expert = routes(first_row * ROUTE_COLUMNS + EXPERT);
    #else
    let first_row = group.x * TILE_ROWS;
    let rows = min(TILE_ROWS, {{count}} - first_row);
    #endif
    var squares = 0.0;  // Of row `lane`.
    #for row in range(tile_rows)
    var sums{{row}} = vec4f();
    #endfor

    for (var slab = 0u; slab < SPANS; slab += SLAB) {
        let spans = min(SLAB, SPANS - slab);
        if thread / SLAB < rows && thread % SLAB < spans {
            var row = first_row + thread / SLAB;
            #if "routes" in ports and not routed
            row = routes(row * ROUTE_COLUMNS + ROW);
            #endif
            staged[thread] = piece_of(row, slab + thread % SLAB);
        }
        workgroupBarrier();
        for (var span = slice; span < spans; span += SLICES) {
            #for panel in range(tile_panels)
            let span{{panel}} = span_of(group.y, {{panel}}u, lane, slab + span);
            #endfor
            #for row in range(tile_rows)
            let piece{{row}} = staged[{{row}}u * SLAB + span];
            #for panel in range(tile_panels)
            sums{{row}}[{{panel}}] = added(sums{{row}}[{{panel}}], span{{panel}}, piece{{row}});
            #endfor
            #endfor
            #if "norm" in ports
            squares += staged[lane % TILE_ROWS * SLAB + span].squares;
            #endif
        }
        workgroupBarrier();
    }

    partial_squares[thread] = squares;
    for (var row = 0u; row < rows; row++) {
        #for panel in range(tile_panels)
        partials[(slice * TILE_PANELS + {{panel}}u) * PANEL + lane] = sums0[{{panel}}];
        #endfor
        #for row in range(1, tile_rows)
        sums{{row - 1}} = sums{{row}};
        #endfor
        workgroupBarrier();
        if slice < OUTPUT_PANELS {
            finish(group.y, slice, lane, row, first_row + row);
        }
        workgroupBarrier();
    }
}
