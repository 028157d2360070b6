// Sequential Huffman decoding. A workgroup takes a restart interval, and each thread a span of its bits. Two
// coefficients share a word, and so may two threads.

const LEAST_SPAN = 1024u;

struct Huffman { shape: u32, input: u32, pictures: u32, intervals: u32, coefficients: u32, refused: u32 }
var<immediate> huffman: Huffman;

struct Scan {
    words: u32,
    period: u32,
    coefficients: u32,
    blocks: u32,
}

struct Cursor {
    position: u32,
    // The block's place in the pattern of tables, times 64, plus the next coefficient.
    place: u32,
}

struct Decoded {
    end: Cursor,
    block: u32,
    valid: bool,
}

// The DC and the AC table of each block of an MCU.
var<workgroup> tables_of: array<vec2u, 64>;
var<workgroup> ends: array<Cursor, MAX_THREADS>;

fn big_endian(at: u32) -> u32 {
    let word = memory[at];
    return (word << 24) | ((word & 0xFF00) << 8) | ((word >> 8) & 0xFF00) | (word >> 24);
}

// `length << 8 | symbol` for the code at the top of `window`, or 0.
fn find_symbol(table: u32, window: u32) -> u32 {
    let entry = half_at(table + HuffmanTable_by_prefix, window >> (32 - PREFIX_BITS));
    if entry != 0 { return entry; }
    var extra = 0u;
    for (var n = 0u; n < 16 - PREFIX_BITS; n++) {
        extra += u32((window >> 16) >= memory[table + HuffmanTable_ends + n]);
    }
    let len = PREFIX_BITS + 1 + extra;
    if len > 16 { return 0; }
    let index = (window >> (32 - len)) + memory[table + HuffmanTable_offsets + extra];
    return (len << 8) | byte_at(table + HuffmanTable_symbols, index);
}

// Takes the symbols that begin before `limit`, and counts the blocks that they complete on from `first_block`.
fn decode_span(scan: Scan, start: Cursor, limit: u32, first_block: u32, writes: bool) -> Decoded {
    var position = start.position;
    var member = start.place / 64;
    var k = start.place % 64;
    var block = first_block;
    var valid = true;
    var index = position / 32;
    var high = big_endian(scan.words + index);
    var low = big_endian(scan.words + index + 1);
    while position < limit && (!writes || block < scan.blocks) {
        let window = (high << (position % 32)) | ((low >> 1) >> (31 - position % 32));
        let entry = find_symbol(select(tables_of[member].x, tables_of[member].y, k > 0), window);
        let len = max(entry >> 8, 1);
        let run = (entry >> 4) & 15;
        let size = entry & 15;
        let is_end = k > 0 && size == 0 && run != 15;
        k += run;
        if writes {
            valid = valid && entry != 0 && (is_end || k < 64);
            if size > 0 && k < 64 {
                let bits = (window << len) >> (32 - size);
                let value = select(bits + 1 - (1u << size), bits, (bits >> (size - 1)) != 0);
                let natural = tables[ZIGZAG + k];
                let word = scan.coefficients + 32 * block + natural / 2;
                atomicOr(&atomics[word], (value & 0xFFFF) << (natural % 2 * 16));
            }
        }
        position += len + size;
        if position / 32 != index {
            index++;
            high = low;
            low = big_endian(scan.words + index + 1);
        }
        k++;
        if k >= 64 || is_end {
            k = 0;
            block++;
            member = select(member + 1, 0, member + 1 == scan.period);
        }
    }
    return Decoded(Cursor(position, member * 64 + k), block, valid);
}

// Turns the differences between DC coefficients into their values. Only the low half of a sum matters.
fn add_predictions(coefficients: u32, mcus: u32) {
    let each = (mcus + MAX_THREADS - 1) / MAX_THREADS;
    let first = min(thread * each, mcus);
    let own_mcus = min(each, mcus - first);
    for (var component = 0u; component < shape(Shape_components); component++) {
        let grid = grid_of(component);
        let blocks = memory[grid + Grid_sampling] * memory[grid + Grid_sampling + 1];
        let next_mcu = 32 * shape(Shape_mcu_blocks);
        let start = coefficients + first * next_mcu + 32 * memory[grid + Grid_first_block];
        var sum = 0u;
        for (var n = 0u; n < own_mcus * blocks; n++) {
            sum += atomicLoad(&atomics[start + n / blocks * next_mcu + n % blocks * 32]);
        }
        sum = block_sum(sum, MAX_THREADS).before;
        for (var n = 0u; n < own_mcus * blocks; n++) {
            let at = start + n / blocks * next_mcu + n % blocks * 32;
            let word = atomicLoad(&atomics[at]);
            sum += word;
            atomicStore(&atomics[at], insertBits(word, sum, 0u, 16u));
        }
    }
}

// Mesa 22's lavapipe silently ends every loop of a thread once they have made 65,535 turns in all.
fn loops_still_run() -> bool {
    var turns = 0u;
    while turns < 3 + unknown_zero { turns++; }
    return turns == 3;
}

@compute @workgroup_size(MAX_THREADS)
fn decode_huffman(ids: Ids) {
    if !begin(ids, huffman.shape, huffman.pictures) { return; }
    if thread < 64 {
        var component = 0u;
        while component + 1 < shape(Shape_components) && memory[grid_of(component + 1) + Grid_first_block] <= thread {
            component++;
        }
        tables_of[thread] = huffman.input + pair_at(picture + Picture_tables + 2 * component) / 4;
    }
    workgroupBarrier();

    let interval = huffman.intervals + (ids.group.z * ids.groups.x + ids.group.x) * Interval_WORDS;
    let first_mcu = ids.group.x * shape(Shape_interval_mcus);
    let mcus = min(shape(Shape_interval_mcus), shape(Shape_mcus) - first_mcu);
    let scan = Scan(
        huffman.input + memory[interval + Interval_start] / 4,
        memory[picture + Picture_period],
        huffman.coefficients + 32 * (memory[picture + Picture_first_block] + first_mcu * shape(Shape_mcu_blocks)),
        mcus * shape(Shape_mcu_blocks),
    );
    let bytes = memory[interval + Interval_bytes];
    let span = max((8 * bytes + MAX_THREADS - 1) / MAX_THREADS, LEAST_SPAN);
    let own_start = min(thread * span, 8 * bytes);
    let limit = min(own_start + span, 8 * bytes);
    let refused = huffman.refused + ids.group.z;

    // Each round settles at least one more thread.
    var start = Cursor(own_start, 0);
    var count = 0u;
    var news = true;
    for (var spent = span; ; spent += span) {
        if spent > PATIENCE {
            atomicStore(&atomics[refused], 1);
            return;
        }
        if news {
            let guess = decode_span(scan, start, limit, 0, false);
            ends[thread] = guess.end;
            count = guess.block;
        }
        workgroupBarrier();
        var given = start;
        if thread > 0 && own_start < 8 * bytes { given = ends[thread - 1]; }
        news = given.position != start.position || given.place != start.place;
        start = given;
        if first_thread(news) == NOBODY { break; }
    }

    let first = block_sum(count, MAX_THREADS).before;
    let decoded = decode_span(scan, start, limit, first, true);
    ends[thread] = decoded.end;
    let last = first_thread(first < scan.blocks && decoded.block == scan.blocks);
    var valid = decoded.valid && last != NOBODY && ends[last % MAX_THREADS].position <= 8 * bytes;
    if valid {
        for (var at = (ends[last].position + 7) / 8 + thread; at < bytes; at += MAX_THREADS) {
            valid = valid && byte_at(scan.words, at) == 0;
        }
    }
    storageBarrier();
    add_predictions(scan.coefficients, mcus);
    if !valid || !loops_still_run() { atomicStore(&atomics[refused], 1); }
}
