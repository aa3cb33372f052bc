//! Text in a column's character set to UTF-8. The copy asks for unconverted bytes, so it and the
//! stream both pass through here.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use encoding_rs::Encoding;

use super::connection::{Connection, quote_name};

#[derive(Clone, Debug, PartialEq)]
pub enum Charset {
    Binary,
    Utf8,
    Utf32,
    /// One byte to a character, by the server's own table.
    Narrow(Arc<[char; 256]>),
    Wide(&'static Encoding),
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
            "utf8" | "utf8mb3" | "utf8mb4" | "ascii" => Self::Utf8,
            "utf32" => Self::Utf32,
            "utf16" | "ucs2" => Self::Wide(encoding_rs::UTF_16BE),
            "utf16le" => Self::Wide(encoding_rs::UTF_16LE),
            "gb2312" | "gbk" | "gb18030" => Self::Wide(encoding_rs::GB18030),
            "big5" => Self::Wide(encoding_rs::BIG5),
            "sjis" | "cp932" => Self::Wide(encoding_rs::SHIFT_JIS),
            "ujis" | "eucjpms" => Self::Wide(encoding_rs::EUC_JP),
            "euckr" => Self::Wide(encoding_rs::EUC_KR),
            _ => return None,
        })
    }
}

/// The character sets of one server.
#[derive(Debug, Default)]
pub struct Charsets {
    by_name: HashMap<String, Charset>,
    name_by_collation: HashMap<usize, String>,
}

impl Charsets {
    pub async fn read(connection: &mut Connection) -> Result<Self> {
        let mut charsets = Self::default();
        let every_byte: String = (0..=255).map(|byte| format!("{byte:02x}")).collect();
        let query = "SELECT character_set_name, maxlen FROM information_schema.character_sets";
        for [name, most_bytes] in connection.rows(query).await? {
            if let Some(charset) = Charset::well_known(&name) {
                charsets.by_name.insert(name, charset);
            } else if most_bytes == "1" {
                let text = format!("CONVERT(x'{every_byte}' USING {})", quote_name(&name));
                let [text] =
                    connection.row(&format!("SELECT CONVERT({text} USING utf8mb4)")).await?;
                if let Ok(table) = <[char; 256]>::try_from(text.chars().collect::<Vec<_>>()) {
                    charsets.by_name.insert(name, Charset::Narrow(Arc::new(table)));
                }
            }
        }
        // From 10.10 MariaDB has collations that serve several sets, with an id for each.
        let view = if connection.mariadb && connection.version >= (10, 10, 0) {
            "collation_character_set_applicability"
        } else {
            "collations"
        };
        let query = format!("SELECT id, character_set_name FROM information_schema.{view}");
        for [id, name] in connection.rows(&query).await? {
            charsets.name_by_collation.insert(id.parse()?, name);
        }
        Ok(charsets)
    }

    pub fn named(&self, name: &str) -> Result<Charset> {
        self.by_name
            .get(name)
            .cloned()
            .with_context(|| format!("the character set {name} is not supported"))
    }

    pub fn of_collation(&self, id: usize) -> Result<Charset> {
        self.named(
            self.name_by_collation
                .get(&id)
                .with_context(|| format!("the collation {id} is unknown"))?,
        )
    }
}
