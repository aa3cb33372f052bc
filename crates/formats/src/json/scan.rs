//! JSON's tokens. Each function takes the position where one starts and gives the one after it.

use std::borrow::Cow;

use crate::block::{Block, WIDTH, append, find};
use crate::infer::{Fit, Misfit, quoted};

#[cold]
pub(crate) fn expected(what: &str, input: &[u8], position: usize) -> Box<Misfit> {
    let found = match input.get(position..) {
        Some(rest @ [_, ..]) => quoted(&rest[..rest.len().min(16)]),
        _ => "the end of the record".into(),
    };
    Misfit::malformed(format!("invalid JSON: expected {what} at byte {position}, found {found}"))
}

/// The byte at `position`, or past the end one that no token starts with.
#[inline(always)]
pub(crate) fn peek(input: &[u8], position: usize) -> u8 {
    input.get(position).copied().unwrap_or(0)
}

#[inline(always)]
pub(crate) fn skip_space(input: &[u8], mut position: usize) -> usize {
    while matches!(peek(input, position), b' ' | b'\n' | b'\r' | b'\t') {
        position += 1;
    }
    position
}

#[inline(always)]
pub(crate) fn word(input: &[u8], start: usize, word: &'static str) -> Fit<usize> {
    match input.get(start..start + word.len()) {
        Some(found) if found == word.as_bytes() => Ok(start + word.len()),
        _ => Err(expected("a value", input, start)),
    }
}

/// Where the printable ASCII after a string's opening quote ends: mostly at its closing quote.
#[inline(always)]
pub(crate) fn plain_end(input: &[u8], start: usize) -> usize {
    find(input, start + 1, |block| block.equal(b'"') | block.equal(b'\\') | block.unprintable())
}

/// A string's content, which is valid UTF-8.
#[inline(always)]
pub(crate) fn string(input: &[u8], start: usize) -> Fit<(Cow<'_, [u8]>, usize)> {
    let end = plain_end(input, start);
    if peek(input, end) == b'"' {
        return Ok((input[start + 1..end].into(), end + 1));
    }
    let mut content = Vec::new();
    let end = append_string(input, start, &mut content)?;
    Ok((content.into(), end))
}

/// Appends any string's content, which is valid UTF-8 unless this fails.
#[inline(never)]
pub(crate) fn append_string(input: &[u8], start: usize, out: &mut Vec<u8>) -> Fit<usize> {
    let (appended, mut position) = (out.len(), start + 1);
    loop {
        let end = find(input, position, |it| it.equal(b'"') | it.equal(b'\\') | it.control());
        append::<16>(out, input, position..end);
        match peek(input, end) {
            b'"' if simdutf8::basic::from_utf8(&out[appended..]).is_ok() => return Ok(end + 1),
            b'"' => return Err(not_utf8()),
            b'\\' => {
                let (letter, after) = escape(input, end)
                    .ok_or_else(|| expected("a valid escape sequence", input, end))?;
                let mut encoded = [0; 4];
                let len = letter.encode_utf8(&mut encoded).len();
                append::<4>(out, &encoded, 0..len);
                position = after;
            }
            _ => return Err(expected("the string's closing quote", input, end)),
        }
    }
}

pub(crate) fn not_utf8() -> Box<Misfit> {
    Misfit::malformed("the text is not UTF-8; for a file, set `encoding`, such as windows-1252")
}

#[inline(always)]
fn escape(input: &[u8], start: usize) -> Option<(char, usize)> {
    let unit = |at: usize| {
        let digits = input.get(at..at + 6)?.strip_prefix(b"\\u")?;
        digits.iter().try_fold(0, |unit, digit| Some(unit * 16 + char::from(*digit).to_digit(16)?))
    };
    let letter = match peek(input, start + 1) {
        same @ (b'"' | b'\\' | b'/') => same.into(),
        b'b' => '\u{8}',
        b'f' => '\u{c}',
        b'n' => '\n',
        b'r' => '\r',
        b't' => '\t',
        _ => {
            let first = unit(start)?;
            if let Some(letter) = char::from_u32(first) {
                return Some((letter, start + 6));
            }
            let pair = [first as u16, unit(start + 6)? as u16];
            return Some((char::decode_utf16(pair).next()?.ok()?, start + 12));
        }
    };
    Some((letter, start + 2))
}

pub(crate) fn number_end(input: &[u8], start: usize) -> Fit<usize> {
    let digits = |from: usize| {
        let count = input[from..].iter().take_while(|byte| byte.is_ascii_digit()).count();
        if count > 0 { Ok(from + count) } else { Err(expected("a value", input, start)) }
    };
    let first = start + usize::from(peek(input, start) == b'-');
    let mut end = if peek(input, first) == b'0' { first + 1 } else { digits(first)? };
    if peek(input, end) == b'.' {
        end = digits(end + 1)?;
    }
    if matches!(peek(input, end), b'e' | b'E') {
        end = digits(end + 1 + usize::from(matches!(peek(input, end + 1), b'+' | b'-')))?;
    }
    Ok(end)
}

/// Where an object or a list ends. Only quotes and brackets are looked at.
#[inline(always)]
pub(crate) fn nested_end(input: &[u8], start: usize) -> Option<usize> {
    // Only the parity of the bits in `quotes` matters: it says whether a string is open.
    let (mut position, mut depth, mut quotes) = (start + 1, 1usize, 0);
    while position < input.len() {
        let block = Block::at(input, position);
        let marks = block.brackets() | block.equal(b'\\');
        if marks == 0 {
            quotes ^= block.equal(b'"');
            position += WIDTH;
            continue;
        }
        quotes ^= block.equal(b'"') & (marks ^ (marks - 1));
        position += marks.trailing_zeros() as usize + 1;
        match input[position - 1] {
            b'\\' => position += 1,
            _ if quotes.count_ones() % 2 == 1 => {}
            b'{' | b'[' => depth += 1,
            _ if depth == 1 => return Some(position),
            _ => depth -= 1,
        }
    }
    None
}

/// Passes over a value. What is inside an object or a list is not checked.
#[inline]
pub(crate) fn skip_value(input: &[u8], start: usize) -> Fit<usize> {
    match peek(input, start) {
        b'{' | b'[' => nested_end(input, start)
            .ok_or_else(|| expected("a closing bracket", input, input.len())),
        b'"' => Ok(string(input, start)?.1),
        b't' => word(input, start, "true"),
        b'f' => word(input, start, "false"),
        b'n' => word(input, start, "null"),
        _ => number_end(input, start),
    }
}

/// A key and its colon. The position given back is that of the value.
#[inline(always)]
pub(crate) fn key(input: &[u8], start: usize) -> Fit<(Cow<'_, [u8]>, usize)> {
    let start = skip_space(input, start);
    if peek(input, start) != b'"' {
        return Err(expected("a key in double quotes", input, start));
    }
    let (key, end) = string(input, start)?;
    let colon = skip_space(input, end);
    if peek(input, colon) != b':' {
        return Err(expected("`:`", input, colon));
    }
    Ok((key, skip_space(input, colon + 1)))
}

/// Calls `item` at the start of each item of an object or a list, where space may come first.
#[inline(always)]
pub(crate) fn items(
    input: &[u8],
    start: usize,
    close: u8,
    mut item: impl FnMut(usize) -> Fit<usize>,
) -> Fit<usize> {
    let first = skip_space(input, start + 1);
    if peek(input, first) == close {
        return Ok(first + 1);
    }
    let mut position = start;
    loop {
        position = item(position + 1)?;
        if peek(input, position) == b',' {
            continue;
        }
        position = skip_space(input, position);
        match peek(input, position) {
            b',' => {}
            byte if byte == close => return Ok(position + 1),
            _ => return Err(expected("`,` or a closing bracket", input, position)),
        }
    }
}

/// Calls `member` with each key of an object and the position of its value.
#[inline(always)]
pub(crate) fn members(
    input: &[u8],
    start: usize,
    mut member: impl FnMut(&[u8], usize) -> Fit<usize>,
) -> Fit<usize> {
    if peek(input, start) != b'{' {
        return Err(expected("an object", input, start));
    }
    items(input, start, b'}', |position| {
        let (key, value) = key(input, position)?;
        member(&key, value)
    })
}

/// Checks that only space follows the record.
#[inline(always)]
pub(crate) fn finish(input: &[u8], end: usize) -> Fit {
    let end = skip_space(input, end);
    if end == input.len() { Ok(()) } else { Err(expected("the end of the record", input, end)) }
}

/// The value of the first member of an object whose key is wanted, as it was written.
pub(crate) fn member(object: &[u8], wanted: impl Fn(&[u8]) -> bool) -> Option<&[u8]> {
    let mut position = skip_space(object, 0);
    let mut separator = b'{';
    while peek(object, position) == separator {
        let (name, start) = key(object, position + 1).ok()?;
        let end = skip_value(object, start).ok()?;
        if wanted(&name) {
            return Some(&object[start..end]);
        }
        (position, separator) = (skip_space(object, end), b',');
    }
    None
}
