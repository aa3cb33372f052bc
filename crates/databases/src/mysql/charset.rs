//! Text in a column's character set to UTF-8. The copy asks for unconverted bytes, so it and the
//! stream both pass through here.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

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
    /// Line by line, each code that the server writes and the character that it reads it as.
    listing: [Vec<u8>; 2],
    /// Built only if a column uses the set.
    codes: OnceLock<Codes>,
}

#[derive(Debug)]
struct Codes {
    length_by_first_byte: [usize; 256],
    characters: HashMap<Box<[u8]>, char>,
}

impl Variant {
    fn decode(&self, mut bytes: &[u8], out: &mut String) {
        let codes = self.codes.get_or_init(|| self.index());
        while let Some(&first) = bytes.first() {
            let code;
            (code, bytes) =
                bytes.split_at(codes.length_by_first_byte[usize::from(first)].min(bytes.len()));
            match (first.is_ascii().then_some(char::from(first)))
                .or_else(|| codes.characters.get(code).copied())
            {
                Some(character) => out.push(character),
                None => out.push_str(&self.standard.decode_without_bom_handling(code).0),
            }
        }
    }

    fn index(&self) -> Codes {
        let mut codes = Codes { length_by_first_byte: [1; 256], characters: HashMap::new() };
        let [written, read] = &self.listing;
        for (code, text) in
            written.split(|&byte| byte == b'\n').zip(String::from_utf8_lossy(read).split('\n'))
        {
            if let (Some(&first), Some(character)) = (code.first(), text.chars().next()) {
                codes.length_by_first_byte[usize::from(first)] = code.len();
                codes.characters.insert(code.into(), character);
            }
        }
        codes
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
            "utf8" | "utf8mb3" | "utf8mb4" | "ascii" => Self::Utf8,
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
        let characters: String =
            ('\\'..='\u{ffff}').flat_map(|character| [character, '\n']).collect();
        connection.execute(&format!("SET @characters = {}", quote_text(&characters))).await?;
        let query = "SELECT character_set_name, maxlen FROM information_schema.character_sets";
        for [name, most_bytes] in connection.rows(query).await? {
            if let Some(charset) = Charset::well_known(&name) {
                charsets.by_name.insert(name, charset);
            } else if let Some(&(_, standard)) = VARIANTS.iter().find(|variant| variant.0 == name) {
                let written = format!("CONVERT(@characters USING {name})");
                let query = format!("SELECT {written}, CONVERT({written} USING utf8mb4)");
                let listing = connection.byte_rows(&query).await?.pop().unwrap_or_default();
                let variant = Variant { standard, listing, codes: OnceLock::new() };
                charsets.by_name.insert(name, Charset::Variant(Arc::new(variant)));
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
