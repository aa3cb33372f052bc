//! Sixteen bytes compared at once. Each comparison gives one bit for each byte.

use std::ops::Range;

pub(crate) const WIDTH: usize = 16;

#[derive(Clone, Copy)]
pub(crate) struct Block {
    bytes: [u8; WIDTH],
    /// Near the end of the input the block starts early, by so many bytes.
    early: u32,
}

impl Block {
    /// The bytes from `position`, which must be inside `input`. No bit is set for what lies
    /// beyond the end.
    #[inline(always)]
    pub fn at(input: &[u8], position: usize) -> Self {
        if let Some(bytes) = input[position..].first_chunk() {
            return Self { bytes: *bytes, early: 0 };
        }
        let early = (WIDTH - (input.len() - position)) as u32;
        let bytes = input.last_chunk().copied().unwrap_or_else(|| {
            let mut padded = [0; WIDTH];
            padded[WIDTH - input.len()..].copy_from_slice(input);
            padded
        });
        Self { bytes, early }
    }

    #[inline(always)]
    pub fn equal(self, byte: u8) -> u32 {
        lanes::equal(self.bytes, byte) >> self.early
    }

    /// Control characters and bytes outside ASCII.
    #[inline(always)]
    pub fn unprintable(self) -> u32 {
        lanes::signed_below(self.bytes, b' ') >> self.early
    }

    #[inline(always)]
    pub fn control(self) -> u32 {
        (lanes::signed_below(self.bytes, b' ') & !lanes::signed_below(self.bytes, 0)) >> self.early
    }

    /// `{`, `}`, `[` and `]`.
    #[inline(always)]
    pub fn brackets(self) -> u32 {
        let folded = Self { bytes: self.bytes.map(|byte| byte | 0x20), ..self };
        folded.equal(b'{') | folded.equal(b'}')
    }
}

/// The first position from `start` that `wanted` marks, or the end of the input.
#[inline(always)]
pub(crate) fn find(input: &[u8], start: usize, wanted: impl Fn(Block) -> u32) -> usize {
    let mut position = start;
    while position < input.len() {
        let marks = wanted(Block::at(input, position));
        if marks != 0 {
            return position + marks.trailing_zeros() as usize;
        }
        position += WIDTH;
    }
    input.len()
}

/// Appends `input[range]`. A copy of `N` bytes needs no call, and taking too many is cheap to undo.
#[inline(always)]
pub(crate) fn append<const N: usize>(out: &mut Vec<u8>, input: &[u8], range: Range<usize>) {
    match input[range.start..].first_chunk::<N>() {
        Some(chunk) if range.len() <= N => {
            let end = out.len() + range.len();
            out.extend_from_slice(chunk);
            out.truncate(end);
        }
        _ => out.extend_from_slice(&input[range]),
    }
}

#[cfg(target_arch = "x86_64")]
mod lanes {
    use std::arch::x86_64::{
        __m128i, _mm_cmpeq_epi8, _mm_cmplt_epi8, _mm_movemask_epi8, _mm_set1_epi8,
    };
    use std::mem::transmute;

    #[inline(always)]
    pub fn equal(bytes: [u8; 16], byte: u8) -> u32 {
        // SAFETY: every x86-64 processor has SSE2, and any 16 bytes are a valid vector.
        unsafe {
            let bytes = transmute::<[u8; 16], __m128i>(bytes);
            _mm_movemask_epi8(_mm_cmpeq_epi8(bytes, _mm_set1_epi8(byte as i8))) as u32
        }
    }

    #[inline(always)]
    pub fn signed_below(bytes: [u8; 16], limit: u8) -> u32 {
        // SAFETY: as above.
        unsafe {
            let bytes = transmute::<[u8; 16], __m128i>(bytes);
            _mm_movemask_epi8(_mm_cmplt_epi8(bytes, _mm_set1_epi8(limit as i8))) as u32
        }
    }
}

#[cfg(not(target_arch = "x86_64"))]
mod lanes {
    #[inline(always)]
    fn mask(bytes: [u8; 16], test: impl Fn(u8) -> bool) -> u32 {
        (0..16).fold(0, |mask, index| mask | u32::from(test(bytes[index])) << index)
    }

    #[inline(always)]
    pub fn equal(bytes: [u8; 16], byte: u8) -> u32 {
        mask(bytes, |other| other == byte)
    }

    #[inline(always)]
    pub fn signed_below(bytes: [u8; 16], limit: u8) -> u32 {
        mask(bytes, |byte| (byte as i8) < limit as i8)
    }
}
