//! Finding one's way in SQL text without parsing it.

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Piece {
    Code,
    Quoted,
    Comment,
    /// A quote or comment that the text ends in.
    Unclosed,
}

/// Cuts text into whole quotes, whole comments, words, and single other characters.
pub(crate) fn pieces(mut text: &str) -> impl Iterator<Item = (Piece, &str)> {
    const ENCLOSURES: [(&str, &str, Piece); 5] = [
        ("'", "'", Piece::Quoted),
        ("\"", "\"", Piece::Quoted),
        ("$$", "$$", Piece::Quoted),
        ("--", "\n", Piece::Comment),
        ("/*", "*/", Piece::Comment),
    ];
    std::iter::from_fn(move || {
        let first = text.chars().next()?;
        let in_word = |c: char| c.is_alphanumeric() || c == '_' || c == '$';
        let (piece, length) = match ENCLOSURES.iter().find(|(open, ..)| text.starts_with(open)) {
            Some(("'", ..)) => string(text, "'"),
            Some((open, close, piece)) => match text[open.len()..].find(close) {
                Some(inside) => (*piece, open.len() + inside + close.len()),
                None if *close == "\n" => (Piece::Comment, text.len()),
                None => (Piece::Unclosed, text.len()),
            },
            None if text.starts_with("E'") || text.starts_with("e'") => string(text, "E'"),
            None if in_word(first) => {
                (Piece::Code, text.find(|c| !in_word(c)).unwrap_or(text.len()))
            }
            None => (Piece::Code, first.len_utf8()),
        };
        let (head, rest) = text.split_at(length);
        text = rest;
        Some((piece, head))
    })
}

/// A quote within it is doubled, and in `E'...'` a backslash escapes the next character.
fn string(text: &str, opening: &str) -> (Piece, usize) {
    let mut position = opening.len();
    loop {
        match text.as_bytes().get(position..) {
            Some([b'\\', ..]) if opening != "'" => position += 2,
            Some([b'\'', b'\'', ..]) => position += 2,
            Some([b'\'', ..]) => return (Piece::Quoted, position + 1),
            Some([_, ..]) => position += 1,
            _ => return (Piece::Unclosed, text.len()),
        }
    }
}

/// The pieces that carry meaning.
pub(crate) fn tokens(text: &str) -> impl Iterator<Item = &str> {
    pieces(text)
        .filter(|(piece, text)| *piece != Piece::Comment && !text.trim().is_empty())
        .map(|(_, text)| text)
}

/// The statements that a `;` ends, and an unfinished one after them.
pub fn split_statements(text: &str) -> (Vec<&str>, Option<&str>) {
    let (mut statements, mut start, mut position) = (Vec::new(), None, 0);
    for (piece, part) in pieces(text) {
        if part == ";" {
            statements.extend(start.take().map(|start| &text[start..position]));
        } else if piece != Piece::Comment && !part.trim().is_empty() {
            start.get_or_insert(position);
        }
        position += part.len();
    }
    (statements, start.map(|start| &text[start..]))
}

/// Whether the statement begins as a query does.
pub fn is_query(sql: &str) -> bool {
    let first = tokens(sql).find(|token| *token != "(").unwrap_or_default();
    ["select", "with", "from", "values"].iter().any(|word| word.eq_ignore_ascii_case(first))
}

/// How many tokens can deepen the statement's tree. A sign in front of a list item does not.
pub(crate) fn count_operators(sql: &str) -> usize {
    const WORDS: &str = "and or xor not is in like ilike similar between at collate div join union intersect except";
    let mut starts_item = false;
    let deepens = |token: &&str| {
        let is_sign = *token == "-" && starts_item;
        starts_item = matches!(*token, "," | "(");
        let is_symbol = token.len() == 1 && "+-*/%|&^~<>=:[@#?!".contains(token);
        (is_symbol && !is_sign) || WORDS.split(' ').any(|word| word.eq_ignore_ascii_case(token))
    };
    tokens(sql).filter(deepens).count()
}
