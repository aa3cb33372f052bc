//! How Postgres writes arrays and bytes as text, which the query engine would take for plain text.

use anyhow::{Context, Result, bail, ensure};
use datafusion::sql::sqlparser::dialect::PostgreSqlDialect;
use datafusion::sql::sqlparser::tokenizer::{Token, Tokenizer};

use crate::sql_text::tokens;

/// Respells each literal that is cast to an array or to `bytea`, as drivers write their values.
pub(super) fn respell(sql: &str) -> Result<String> {
    let (words, mut respelled): (Vec<_>, _) = (tokens(sql).collect(), sql.to_owned());
    for start in (0..words.len()).rev() {
        let (literal, target) = match &words[start..] {
            [literal, ":", ":", target @ ..] => (*literal, target),
            [literal, word, target @ ..] if word.eq_ignore_ascii_case("as") => (*literal, target),
            _ => continue,
        };
        let Some(inside) = text_of(literal) else { continue };
        let is_bytes = target.first().is_some_and(|name| name.eq_ignore_ascii_case("bytea"));
        let spell = |item: Option<&str>| match item {
            None => Ok("null".into()),
            Some(text) if !is_bytes => Ok(format!("'{}'", text.replace('\'', "''"))),
            Some(text) => unescape(text.as_bytes()).map(|bytes| {
                format!("X'{}'", String::from_iter(bytes.iter().map(|byte| format!("{byte:02x}"))))
            }),
        };
        let value = match target {
            [_, "[", ..] => {
                let items = array_items(&inside)?.into_iter().map(|item| spell(item.as_deref()));
                format!("make_array({})", items.collect::<Result<Vec<_>>>()?.join(", "))
            }
            [_, after @ ..]
                if is_bytes && (words[start + 1] == ":" || after.first() == Some(&")")) =>
            {
                spell(Some(&inside))?
            }
            _ => continue,
        };
        let offset = literal.as_ptr().addr() - sql.as_ptr().addr();
        respelled.replace_range(offset..offset + literal.len(), &value);
    }
    Ok(respelled)
}

fn text_of(literal: &str) -> Option<String> {
    let literal = Some(literal).filter(|literal| literal.ends_with('\''))?;
    match Tokenizer::new(&PostgreSqlDialect {}, literal).tokenize().ok()?.pop()? {
        Token::SingleQuotedString(text) | Token::EscapedStringLiteral(text) => Some(text),
        _ => None,
    }
}

/// The items of an array as Postgres writes it, such as `{a,"b c",NULL}`.
pub(super) fn array_items(text: &str) -> Result<Vec<Option<String>>> {
    const FORM: &str = r#"an array must have one dimension, and be written like {1,2} or {"a b"}"#;
    let inside = text.trim().strip_prefix('{').and_then(|rest| rest.strip_suffix('}'));
    let mut rest = inside.context(FORM)?.trim().chars().peekable();
    let mut items = Vec::new();
    while rest.peek().is_some() {
        let (mut item, mut in_quotes, mut is_literal, mut length) =
            (String::new(), false, false, 0);
        while let Some(character) = rest.next() {
            match character {
                '"' => (in_quotes, is_literal) = (!in_quotes, true),
                '\\' => {
                    item.push(rest.next().context(FORM)?);
                    is_literal = true;
                }
                _ if in_quotes => item.push(character),
                ',' => {
                    ensure!(rest.peek().is_some(), FORM);
                    break;
                }
                '{' | '}' => bail!(FORM),
                // Bare spaces count only within an item.
                _ if character.is_ascii_whitespace() => {
                    item.extend((!item.is_empty()).then_some(character));
                    continue;
                }
                _ => item.push(character),
            }
            length = item.len();
        }
        ensure!(!in_quotes && (is_literal || length > 0), FORM);
        item.truncate(length);
        items.push((is_literal || !item.eq_ignore_ascii_case("null")).then_some(item));
    }
    Ok(items)
}

/// A `bytea` as text: `\x` and hex digits, or else bytes with octal escapes.
pub(super) fn unescape(mut text: &[u8]) -> Result<Vec<u8>> {
    const FORM: &str = r"bytes must be written like \x00ff";
    let byte = |digits: &[u8], radix| u8::from_str_radix(str::from_utf8(digits).ok()?, radix).ok();
    if let Some(hex) = text.strip_prefix(br"\x") {
        let bytes = hex.chunks(2).map(|pair| byte(pair, 16).filter(|_| pair.len() == 2));
        return bytes.collect::<Option<_>>().context(FORM);
    }
    let mut bytes = Vec::new();
    loop {
        let (next, length) = match text {
            [] => return Ok(bytes),
            [b'\\', b'\\', ..] => (b'\\', 2),
            [b'\\', rest @ ..] => {
                (rest.get(..3).and_then(|octal| byte(octal, 8)).context(FORM)?, 4)
            }
            [plain, ..] => (*plain, 1),
        };
        bytes.push(next);
        text = &text[length..];
    }
}
