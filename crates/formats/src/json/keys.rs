//! Finds a struct's child by its key, mostly without parsing the key.
//!
//! Records tend to repeat the key order and the spacing of the one before. So the bytes that
//! came next last time are tried first, then those that a small cache suggests.

use hashbrown::HashMap;

use super::scan;
use crate::block::Block;
use crate::infer::{Cause, Fit, MOST_FIELDS, Misfit};
use crate::shape::{Kind, Node};

const WINDOW_BYTES: usize = 32;
const SLOTS_PER_CHILD: usize = 16;

/// The next bytes of a record. Past its end they are zero, which no key has.
type Window = [u128; 2];

/// For each length, the bits of so many bytes.
static MASKS: [Window; WINDOW_BYTES + 1] = {
    let (mut masks, mut len) = ([[0; 2]; WINDOW_BYTES + 1], 1);
    while len <= WINDOW_BYTES {
        masks[len] = masks[len - 1];
        masks[len][(len - 1) / 16] |= 0xff << (8 * ((len - 1) % 16));
        len += 1;
    }
    masks
};

#[derive(Default)]
pub(crate) struct Keys {
    by_name: HashMap<Box<[u8]>, usize>,
    /// What came after each child last time, and in the last place what came first.
    after: Vec<Written>,
    /// How each child's key was last written.
    written: Vec<Written>,
    /// From a hash of a key's bytes to the child that had them last.
    slots: Vec<u16>,
}

/// A key as it was written, from the comma before it up to its value.
#[derive(Clone, Copy)]
struct Written {
    bytes: Window,
    mask: Window,
    len: usize,
    child: usize,
}

impl Written {
    /// Its bytes lie outside its mask, so it matches nothing.
    const NEVER: Self = Self { bytes: [1, 0], mask: [0; 2], len: 0, child: 0 };

    fn new(window: Window, len: usize, child: usize) -> Self {
        let Some(&mask) = MASKS.get(len) else { return Self::NEVER };
        Self { bytes: [window[0] & mask[0], window[1] & mask[1]], mask, len, child }
    }

    #[inline(always)]
    fn matches(&self, window: Window) -> bool {
        let differs = |half: usize| (window[half] & self.mask[half]) ^ self.bytes[half];
        differs(0) | differs(1) == 0
    }
}

#[inline(always)]
fn window(input: &[u8], start: usize) -> Window {
    let rest = &input[start..];
    if let Some((low, tail)) = rest.split_first_chunk()
        && let Some(high) = tail.first_chunk()
    {
        return [u128::from_le_bytes(*low), u128::from_le_bytes(*high)];
    }
    let last = |len: usize| match input.last_chunk() {
        _ if len == 0 => 0,
        Some(last) => u128::from_le_bytes(*last) >> (8 * (16 - len)),
        None => rest.iter().rev().fold(0, |word, byte| word << 8 | u128::from(*byte)),
    };
    match rest.first_chunk() {
        Some(low) => [u128::from_le_bytes(*low), last(rest.len() - 16)],
        None => [last(rest.len()), 0],
    }
}

/// A hash of the bytes before the first colon.
#[inline(always)]
fn hash(window: Window) -> usize {
    let colons = |half: u128| Block::at(&half.to_le_bytes(), 0).equal(b':');
    let mask = MASKS[(colons(window[0]) | colons(window[1]) << 16).trailing_zeros() as usize];
    let key = (window[0] & mask[0]) ^ (window[1] & mask[1]).rotate_left(29);
    let folded = key as u64 ^ ((key >> 64) as u64).rotate_left(13);
    let product = u128::from(folded) * 0x9e37_79b9_7f4a_7c15;
    ((product >> 64) as u64 ^ product as u64) as usize >> 16
}

impl Keys {
    pub fn of(node: &Node) -> Self {
        if node.kind != Kind::Struct {
            return Self::default();
        }
        let sources = node.children.iter().map(|child| child.source.as_deref()).zip(0..);
        let by_name = sources.filter_map(|(name, index)| Some((name?.as_bytes().into(), index)));
        let places = node.children.len() + 1;
        Self {
            by_name: by_name.collect(),
            after: vec![Written::NEVER; places],
            written: vec![Written::NEVER; places],
            slots: vec![0; (SLOTS_PER_CHILD * places).next_power_of_two()],
        }
    }

    /// The child whose key is at `start`, and the position after the colon.
    #[inline(always)]
    pub fn next(&mut self, previous: usize, input: &[u8], start: usize) -> Fit<(usize, usize)> {
        let expected = &self.after[previous];
        if expected.matches(window(input, start)) {
            return Ok((expected.child, start + expected.len));
        }
        self.look_up(previous, input, start)
    }

    #[inline(never)]
    fn look_up(&mut self, previous: usize, input: &[u8], start: usize) -> Fit<(usize, usize)> {
        let window = window(input, start);
        let slot = hash(window) & (self.slots.len() - 1);
        let cached = &self.written[usize::from(self.slots[slot])];
        if cached.matches(window) {
            self.after[previous] = *cached;
            return Ok((cached.child, start + cached.len));
        }
        let (key, value) = scan::key(input, start)?;
        let Some(&child) = self.by_name.get(&*key) else { return Err(new_fields(input, start)) };
        self.written[child] = Written::new(window, value - start, child);
        (self.after[previous], self.slots[slot]) = (self.written[child], child as u16);
        Ok((child, value))
    }
}

/// Names the rest of the object's keys, so that the shape learns them in one step.
#[cold]
fn new_fields(input: &[u8], start: usize) -> Box<Misfit> {
    let mut names = Vec::new();
    let walked = scan::items(input, start - 1, b'}', |position| {
        let (key, value) = scan::key(input, position)?;
        if names.len() <= MOST_FIELDS {
            names.push(String::from_utf8_lossy(&key).into_owned());
        }
        scan::skip_value(input, value)
    });
    walked.err().unwrap_or_else(|| Misfit::new(Cause::Fields(names)))
}
