//! Small changes to bytes, of the kinds that parsers get wrong.

use std::ops::Range;

use fastrand::Rng;

const MOST_BYTES: usize = 16 << 10;
const PUNCTUATION: &[u8] = b"\"'`\\{}[](),:;0-+.eEu$ \t\r\n\xff\xc3\0";
/// The ends of each range, as binary lengths, as varints and as text.
const EXTREMES: [&[u8]; 16] = [
    b"\0\0\0\0",
    b"\xff\xff",
    b"\xff\xff\xff\xff",
    b"\x7f\xff\xff\xff\xff\xff\xff\xff",
    b"\xff\xff\xff\xff\xff\xff\xff\x7f",
    b"\x80\0\0\0\0\0\0\0",
    b"\0\0\0\0\0\0\0\x80",
    b"\xfe\xff\xff\xff\xff\xff\xff\xff\xff\x01",
    b"\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01",
    b"2147483648",
    b"-9223372036854775808",
    b"18446744073709551615",
    b"99999999999999999999999999999999999999",
    b"e-2147483648",
    b"\\ud83d",
    "é漢😀".as_bytes(),
];

/// Changes `bytes` in one place, perhaps with a piece of `donor`.
pub fn mutate(random: &mut Rng, bytes: &mut Vec<u8>, donor: &[u8]) {
    let piece = stretch(random, bytes.len());
    let at = piece.start;
    let old = bytes.get(at).copied().unwrap_or_default();
    let new = match random.u8(..16) {
        0 => return bytes.truncate(at),
        1 | 2 => return drop(bytes.drain(piece)),
        3 => bytes[piece].repeat(1 << random.u8(..7)),
        4 | 5 => donor[stretch(random, donor.len())].to_vec(),
        6..=8 => EXTREMES[random.usize(..EXTREMES.len())].to_vec(),
        9 | 10 => vec![PUNCTUATION[random.usize(..PUNCTUATION.len())]],
        11 => vec![old ^ 1 << random.u8(..8)],
        12 => vec![old.wrapping_add_signed(random.i8(-4..=4))],
        13 => vec![random.u8(..20)],
        _ => vec![random.u8(..)],
    };
    // Most bytes are overwritten, since an insertion spoils every length around it.
    let replaced = if random.u8(..4) == 0 { 0 } else { new.len().min(bytes.len() - at) };
    bytes.splice(at..at + replaced, new);
    bytes.truncate(MOST_BYTES.max(donor.len()));
}

fn stretch(random: &mut Rng, length: usize) -> Range<usize> {
    let (start, longest) = (random.usize(..=length), 1 << random.u8(..7));
    start..length.min(start + random.usize(1..=longest))
}
