//! Text in a column's character set to UTF-8. The copy asks for unconverted bytes, so it and the
//! stream both pass through here.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use encoding_rs::Encoding;

use super::connection::{Connection, quote_name, quote_text};

#[derive(Clone, Debug)]
pub enum Charset {
    Binary,
    Utf8,
    Utf32,
    /// One byte to a character, by the server's own table.
    Narrow(Arc<[char; 256]>),
    Wide(&'static Encoding),
    /// A set of which the server reads some codes otherwise than the Encoding Standard does.
    Variant(Arc<Variant>),
}

/// The sets that are variants, each with the encoding that it is a variant of.
const VARIANTS: [(&str, &Encoding); 5] = [
    ("big5", encoding_rs::BIG5),
    ("eucjpms", encoding_rs::EUC_JP),
    ("gb2312", encoding_rs::GBK),
    ("sjis", encoding_rs::SHIFT_JIS),
    ("ujis", encoding_rs::EUC_JP),
];

#[derive(Debug)]
pub struct Variant {
    standard: &'static Encoding,
    length_by_first_byte: [usize; 256],
    characters: HashMap<Box<[u8]>, char>,
}

impl Variant {
    /// Has the server write each character in the set, and read it back.
    async fn learn(
        connection: &mut Connection,
        name: &str,
        standard: &'static Encoding,
    ) -> Result<Self> {
        let lines: String = ('\\'..='\u{ffff}').flat_map(|character| [character, '\n']).collect();
        let written = format!("CONVERT({} USING {name})", quote_text(&lines));
        let query = format!("SELECT {written}, CONVERT({written} USING utf8mb4)");
        let [written, read] = connection.byte_rows(&query).await?.pop().unwrap_or_default();
        let mut variant =
            Self { standard, length_by_first_byte: [1; 256], characters: HashMap::new() };
        for (code, text) in
            written.split(|&byte| byte == b'\n').zip(str::from_utf8(&read)?.split('\n'))
        {
            if let (Some(&first), Some(character)) = (code.first(), text.chars().next()) {
                variant.length_by_first_byte[usize::from(first)] = code.len();
                variant.characters.insert(code.into(), character);
            }
        }
        Ok(variant)
    }

    fn decode(&self, mut bytes: &[u8], out: &mut String) {
        while let Some(&first) = bytes.first() {
            let code;
            (code, bytes) =
                bytes.split_at(self.length_by_first_byte[usize::from(first)].min(bytes.len()));
            if first.is_ascii() {
                out.push(first.into());
            } else if let Some(&character) = self.characters.get(code) {
                out.push(character);
            } else {
                out.push_str(&self.standard.decode_without_bom_handling(code).0);
            }
        }
    }
}

impl Charset {
    /// Bytes that are no character become U+FFFD.
    #[inline]
    pub fn decode<'a>(&self, bytes: &'a [u8], scratch: &'a mut String) -> &'a str {
        if let (Self::Utf8, Ok(text)) = (self, simdutf8::basic::from_utf8(bytes)) {
            return text;
        }
        scratch.clear();
        match self {
            Self::Binary | Self::Utf8 => scratch.push_str(&String::from_utf8_lossy(bytes)),
            Self::Utf32 => scratch.extend(bytes.as_chunks().0.iter().map(|&unit| {
                char::from_u32(u32::from_be_bytes(unit)).unwrap_or(char::REPLACEMENT_CHARACTER)
            })),
            Self::Narrow(table) => {
                scratch.extend(bytes.iter().map(|&byte| table[usize::from(byte)]))
            }
            Self::Variant(variant) => variant.decode(bytes, scratch),
            Self::Wide(encoding) => {
                let mut decoder = encoding.new_decoder_without_bom_handling();
                scratch.reserve(decoder.max_utf8_buffer_length(bytes.len()).unwrap_or_default());
                // All the input is taken, since the room for the worst case is there.
                let _ = decoder.decode_to_string(bytes, scratch, true);
            }
        }
        scratch
    }

    fn well_known(name: &str) -> Option<Self> {
        Some(match name {
            "binary" => Self::Binary,
            // JSON names no set.
            "" | "utf8" | "utf8mb3" | "utf8mb4" | "ascii" => Self::Utf8,
            "utf32" => Self::Utf32,
            "utf16" | "ucs2" => Self::Wide(encoding_rs::UTF_16BE),
            "utf16le" => Self::Wide(encoding_rs::UTF_16LE),
            "gbk" | "gb18030" => Self::Wide(encoding_rs::GB18030),
            "cp932" => Self::Wide(encoding_rs::SHIFT_JIS),
            "euckr" => Self::Wide(encoding_rs::EUC_KR),
            _ => return None,
        })
    }
}

/// A set that [`Charsets::learn`] has yet to ask the server about.
#[derive(Debug, thiserror::Error)]
#[error("the character set {0} is not known")]
pub struct Unlearned(pub String);

/// The character sets of one server.
#[derive(Debug, Default)]
pub struct Charsets {
    learned: HashMap<String, Charset>,
    name_by_collation: HashMap<usize, String>,
}

impl Charsets {
    pub async fn with_collations(connection: &mut Connection) -> Result<Self> {
        // From 10.10 MariaDB has collations that serve several sets, with an id for each.
        let view = if connection.mariadb && connection.version >= (10, 10, 0) {
            "collation_character_set_applicability"
        } else {
            "collations"
        };
        let query = format!("SELECT id, character_set_name FROM information_schema.{view}");
        let rows = connection.rows(&query).await?.into_iter();
        Ok(Self::of(rows.map(|[id, name]| Ok((id.parse()?, name))).collect::<Result<Vec<_>>>()?))
    }

    /// From each collation's id and the name of its set.
    pub fn of(collations: impl IntoIterator<Item = (usize, String)>) -> Self {
        Self { name_by_collation: collations.into_iter().collect(), ..Self::default() }
    }

    pub async fn learn(&mut self, connection: &mut Connection, name: &str) -> Result<()> {
        if self.named(name).is_ok() {
            return Ok(());
        }
        let charset = if let Some(&(_, standard)) =
            VARIANTS.iter().find(|variant| variant.0 == name)
        {
            Charset::Variant(Arc::new(Variant::learn(connection, name, standard).await?))
        } else {
            let every_byte: String = (0..=255).map(|byte| format!("{byte:02x}")).collect();
            let text = format!("CONVERT(x'{every_byte}' USING {})", quote_name(name));
            let [text] = connection.row(&format!("SELECT CONVERT({text} USING utf8mb4)")).await?;
            let table = text.chars().collect::<Vec<_>>().try_into().ok();
            Charset::Narrow(Arc::new(
                table.with_context(|| format!("the character set {name} is not supported"))?,
            ))
        };
        self.learned.insert(name.to_owned(), charset);
        Ok(())
    }

    pub fn named(&self, name: &str) -> Result<Charset> {
        let charset = Charset::well_known(name).or_else(|| self.learned.get(name).cloned());
        Ok(charset.ok_or_else(|| Unlearned(name.to_owned()))?)
    }

    pub fn of_collation(&self, id: usize) -> Result<Charset> {
        self.named(
            self.name_by_collation
                .get(&id)
                .with_context(|| format!("the collation {id} is unknown"))?,
        )
    }
}
