//! Reads the protocol's integers and strings from a slice.

use anyhow::{Context, Result, anyhow};

/// The bytes of a packet or event that are still to be read.
#[derive(Clone, Copy)]
pub struct Reader<'a>(pub &'a [u8]);

#[cold]
fn cut_short() -> anyhow::Error {
    anyhow!("the server sent a value that is cut short")
}

impl<'a> Reader<'a> {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub fn take(&mut self, length: usize) -> Result<&'a [u8]> {
        let (head, rest) = self.0.split_at_checked(length).ok_or_else(cut_short)?;
        self.0 = rest;
        Ok(head)
    }

    #[inline]
    pub fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (head, rest) = self.0.split_first_chunk().ok_or_else(cut_short)?;
        self.0 = rest;
        Ok(*head)
    }

    #[inline]
    pub fn byte(&mut self) -> Result<u8> {
        Ok(self.array::<1>()?[0])
    }

    /// A little-endian integer of up to eight bytes.
    #[inline]
    pub fn uint(&mut self, width: usize) -> Result<u64> {
        // One unaligned load and a mask beat a copy of variable length.
        if let (Some(word), 1..=8) = (self.0.first_chunk(), width) {
            self.0 = &self.0[width..];
            return Ok(u64::from_le_bytes(*word) & (u64::MAX >> (64 - 8 * width)));
        }
        Ok(self.take(width)?.iter().rfold(0, |value, &byte| value << 8 | u64::from(byte)))
    }

    /// A little-endian two's-complement integer of one to eight bytes.
    #[inline]
    pub fn int(&mut self, width: usize) -> Result<i64> {
        let unused_bits = 64 - 8 * width;
        Ok((self.uint(width)? << unused_bits) as i64 >> unused_bits)
    }

    #[inline]
    pub fn big_endian(&mut self, width: usize) -> Result<u64> {
        Ok(self.take(width)?.iter().fold(0, |value, &byte| value << 8 | u64::from(byte)))
    }

    /// A length-encoded integer.
    #[inline]
    pub fn packed(&mut self) -> Result<usize> {
        Ok(match self.byte()? {
            0xfc => self.uint(2)? as usize,
            0xfd => self.uint(3)? as usize,
            0xfe => self.uint(8)? as usize,
            small => usize::from(small),
        })
    }

    /// Bytes that follow their length-encoded length.
    #[inline]
    pub fn packed_bytes(&mut self) -> Result<&'a [u8]> {
        let length = self.packed()?;
        self.take(length)
    }

    /// Bytes that follow their length of `width` bytes.
    #[inline]
    pub fn prefixed(&mut self, width: usize) -> Result<&'a [u8]> {
        let length = self.uint(width)?;
        self.take(length as usize)
    }

    pub fn at(&self, offset: usize) -> Result<Self> {
        self.0.get(offset..).map(Reader).context("the server sent an offset that is out of range")
    }
}

/// Reads a bitmap whose first bit is the lowest of its first byte.
#[inline]
pub fn bit(bitmap: &[u8], index: usize) -> bool {
    bitmap[index / 8] >> (index % 8) & 1 == 1
}
