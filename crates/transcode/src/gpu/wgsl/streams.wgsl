// The three streams of a cleanup segment. Their plain bits are in workgroup memory, from the low end of each word. A
// warp stuffs 32 bytes at a time, and keeps those up to the first that shifts the rest.
//
// Workgroup memory has one size for all blocks, so MagSgn is a ring, which is stuffed as it fills. It holds the 6,144
// bits that 32 pairs of quads can add, and the 255 that may be left over.

const RING_WORDS = 256u;
// Where each stream begins in `plain`. MEL takes VLC's place once that has been stuffed.
const MAGNITUDES = 0u;
const VLC = RING_WORDS;
const EVENTS = VLC + VLC_WORDS;
const STUFFED_VLC = EVENTS + EVENT_WORDS;
const PLAIN_WORDS = STUFFED_VLC + STUFFED_VLC_WORDS;

var<workgroup> plain: array<atomic<u32>, PLAIN_WORDS>;

fn word_of(stream: u32, index: u32) -> u32 { return select(stream + index, index % RING_WORDS, stream == MAGNITUDES); }

// Adds up to 32 bits to zeroed words, which other lanes may share.
fn put_bits(stream: u32, position: u32, bits: u32) {
    let beyond = (bits >> 1) >> (31 - position % 32);
    if bits != 0 { atomicOr(&plain[word_of(stream, position / 32)], bits << (position % 32)); }
    if beyond != 0 { atomicOr(&plain[word_of(stream, position / 32 + 1)], beyond); }
}

fn peek(stream: u32, position: u32) -> u32 {
    let low = atomicLoad(&plain[word_of(stream, position / 32)]);
    let high = atomicLoad(&plain[word_of(stream, position / 32 + 1)]);
    return ((low >> (position % 32)) | ((high << 1) << (31 - position % 32))) & 0xFF;
}

// The segment's slot, its length so far, and its latest bytes, from which whole words are stored.
var<private> slot: u32;
var<private> written: u32;
var<workgroup> latest: array<u32, 64>;

// Appends the bytes of the first `count` lanes.
fn emit(byte: u32, count: u32) {
    workgroupBarrier();
    if lane < count { latest[(written + lane) % 64] = byte; }
    workgroupBarrier();
    // A word that is stored again is stored by the same lane.
    let word = written / 4 + (lane - written / 4) % 32;
    written += count;
    if 4 * word < written {
        let at = 4 * word % 64;
        memory[slot + word] = pack4xU8(vec4(latest[at], latest[at + 1], latest[at + 2], latest[at + 3]));
    }
}

// How far MagSgn has been stuffed, and whether its latest byte was all ones.
var<private> stuffed: u32;
var<private> after_ones: u32;

// Stuffs MagSgn while it has `least` bits before `end`. Eight ones must follow its very end.
fn stuff_magnitudes(end: u32, least: u32) {
    while stuffed + least <= end {
        workgroupBarrier();
        let own = stuffed + 8 * lane - select(0, after_ones, lane > 0);
        let byte = select(0, peek(MAGNITUDES, own) & (0xFFu >> select(0, after_ones, lane == 0)), own < end);
        let ones = first_thread(byte == 0xFF);
        let count = select(ones + 1, min((end - stuffed + after_ones + 7) / 8, 32), ones == NOBODY);
        let next = stuffed + 8 * count - after_ones;
        if stuffed / 32 + lane < next / 32 { atomicStore(&plain[word_of(MAGNITUDES, stuffed / 32 + lane)], 0); }
        emit(byte, count);
        stuffed = next;
        after_ones = u32(ones != NOBODY);
    }
}

// A stream's whole bytes, and the bits of the partial one that follows them.
struct Stuffed {
    len: u32,
    partial: u32,
    bits: u32,
}

fn stuff_vlc(end: u32) -> Stuffed {
    var position = 0u;
    var len = 0u;
    var previous = 0u;
    loop {
        let left = end - position;
        var byte = 0u;
        var before = previous;
        if 8 * lane < left {
            byte = peek(VLC, position + 8 * lane);
            if lane > 0 { before = peek(VLC, position + 8 * lane - 8); }
        }
        let early = first_thread(before > 0x8F && (byte & 0x7F) == 0x7F);
        let count = select(early + 1, min(left / 8, 32), early == NOBODY);
        if lane < count { put_bits(STUFFED_VLC, 8 * (len + lane), select(byte, 0x7F, lane == early)); }
        position += 8 * count - u32(early != NOBODY);
        len += count;
        if early == NOBODY && count < 32 { break; }
        previous = 0x7F;
        if early == NOBODY { previous = peek(VLC, position - 8); }
    }
    return Stuffed(len, peek(VLC, position), end - position);
}

// Runs the MEL coder on one lane, four events at a time, and returns the length of its plain bits.
fn code_mel(count: u32) -> u32 {
    workgroupBarrier();
    for (var n = lane; n < VLC_WORDS; n += 32) { atomicStore(&plain[VLC + n], 0); }
    workgroupBarrier();
    var end = 0u;
    if lane == 0 {
        var place = 0u;
        for (var n = 0u; n < count; n += 4) {
            let entry = tables[MEL_STEPS + 16 * place + extractBits(atomicLoad(&plain[EVENTS + n / 32]), n % 32, 4u)];
            put_bits(VLC, end, entry >> 12);
            end += (entry >> 7) & 31;
            place = entry % 128;
        }
        if place >= 64 || extractBits(MEL_BETWEEN_RUNS[place / 32 % 2], place % 32, 1u) == 0 {
            put_bits(VLC, end, 1);
            end++;
        }
    }
    return block_sum(end, 32).total;
}

// The `n`th byte of MEL from `position` on, of which the first has `short` bits fewer than eight.
fn mel_byte(position: u32, short: u32, n: u32) -> u32 {
    return reverseBits(peek(VLC, position + 8 * n - select(0, short, n > 0))) >> (24 + select(0, short, n == 0));
}

// Appends its whole bytes. Zeros follow the end, so a byte of ones is whole.
fn stuff_mel(end: u32) -> Stuffed {
    let start = written;
    var position = 0u;
    var short = 0u;
    var rest: Stuffed;
    loop {
        let left = end - position + short;
        let byte = mel_byte(position, short, lane);
        let ones = first_thread(byte == 0xFF);
        let count = select(ones + 1, min(left / 8, 32), ones == NOBODY);
        emit(byte, count);
        rest = Stuffed(written - start, mel_byte(position, short, count), left % 8);
        if ones == NOBODY && count < 32 { break; }
        position += 8 * count - short;
        short = u32(ones != NOBODY);
    }
    return rest;
}

// Appends the two partial bytes, and VLC backwards, whose last 12 bits are the length of all since MagSgn.
fn join_suffix(mel: Stuffed, vlc: Stuffed) {
    let start = written - mel.len;
    let fused = mel.partial | vlc.partial;
    let masks = vec2((0xFF00u >> mel.bits) & 0xFF, (1u << vlc.bits) - 1);
    if vlc.len > 1 && all((vec2(fused) & masks) == vec2(mel.partial, vlc.partial)) && fused != 0xFF {
        emit(fused, u32(mel.bits + vlc.bits > 0));
    } else {
        emit(mel.partial, u32(mel.bits > 0));
        emit(vlc.partial, u32(vlc.bits > 0));
    }
    let len = written - start + vlc.len;
    // Where VLC has only one whole byte, the other half of the length goes in its partial one.
    if vlc.len == 1 {
        written--;
        emit((vlc.partial & 0xF0) | (len & 0x0F), 1);
    }
    for (var done = 0u; done < vlc.len; done += 32) {
        let index = vlc.len - 1 - min(done + lane, vlc.len - 1);
        var byte = peek(STUFFED_VLC, 8 * index);
        if index == 1 { byte = (byte & 0xF0) | (len & 0x0F); }
        emit(select(byte, len >> 4, index == 0), min(vlc.len - done, 32));
    }
}
