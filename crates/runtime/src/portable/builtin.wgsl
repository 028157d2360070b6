// The runtime's own kernels. A workgroup takes 1,024 words of the destination, and a thread every 256th of those.

// Offsets are bytes into the bindings.
struct Transfer {
    destination: u32,
    // An offset, or for a fill the byte four times over.
    source: u32,
    len: u32,
}

var<immediate> transfer: Transfer;
@group(0) @binding(0) var<storage, read_write> destination: array<u32>;
@group(0) @binding(1) var<storage> source: array<u32>;

// The first and the last byte, plus one, of this thread's `n`th word that the transfer covers.
fn bytes_of(group: u32, thread: u32, n: u32) -> vec2u {
    let first = 4 * (transfer.destination / 4 + 1024 * group + 256 * n + thread);
    return vec2(max(first, transfer.destination), min(first + 4, transfer.destination + transfer.len));
}

fn store(bytes: vec2u, value: u32) {
    let word = bytes.x / 4;
    if bytes.y - bytes.x == 4 {
        destination[word] = value;
    } else {
        destination[word] = insertBits(destination[word], value, bytes.x % 4 * 8, (bytes.y - bytes.x) * 8);
    }
}

@compute @workgroup_size(256)
fn fill(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    for (var n = 0u; n < 4; n++) {
        let bytes = bytes_of(group.x, thread, n);
        if bytes.x < bytes.y { store(bytes, transfer.source); }
    }
}

@compute @workgroup_size(256)
fn copy(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    for (var n = 0u; n < 4; n++) {
        let bytes = bytes_of(group.x, thread, n);
        if bytes.x >= bytes.y { return; }
        let at = transfer.source + (bytes.x - transfer.destination);
        var value = source[at / 4] >> (at % 4 * 8);
        if at % 4 + (bytes.y - bytes.x) > 4 { value |= source[at / 4 + 1] << (32 - at % 4 * 8); }
        store(bytes, value);
    }
}

// Ends every submission.
@compute @workgroup_size(1)
fn count() {
    destination[0]++;
}
