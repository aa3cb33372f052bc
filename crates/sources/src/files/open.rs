//! A file's content as plain UTF-8.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};

use anyhow::{Context, Result, bail};
use encoding_rs::Encoding;
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;
use lakefeed_formats::DecodeOptions;

const GZIP: [u8; 2] = [0x1f, 0x8b];
const ZSTD: [u8; 4] = [0x28, 0xb5, 0x2f, 0xfd];

/// How files start that are often taken for text.
const NOT_TEXT: [(&[u8], &str); 6] = [
    (b"PK\x03\x04", "it is a zip archive or a workbook; save its table as CSV"),
    (b"\xd0\xcf\x11\xe0", "it is a workbook; save its table as CSV"),
    (b"BZh91AY&SY", "it is compressed with bzip2; use gzip or zstd"),
    (b"\xfd7zXZ\0", "it is compressed with xz; use gzip or zstd"),
    (b"PAR1\x15", "it is Parquet; set `format: parquet`"),
    (b"Obj\x01", "it is Avro; set `format: avro`"),
];

pub(super) struct Content {
    pub bytes: Box<dyn Read>,
    /// The bytes are the file's own, so an offset in them is one in the file.
    pub is_verbatim: bool,
}

pub(super) fn encoding(options: &DecodeOptions) -> Result<Option<&'static Encoding>> {
    let named = options.decoding.encoding.as_ref().map(|label| {
        Encoding::for_label(label.as_bytes())
            .with_context(|| format!("`{label}` is not an encoding, such as windows-1252 or gbk"))
    });
    Ok(named.transpose()?.filter(|encoding| *encoding != encoding_rs::UTF_8))
}

pub(super) fn refuse_binary(start: &[u8]) -> Result<()> {
    NOT_TEXT
        .iter()
        .find(|(magic, _)| start.starts_with(magic))
        .map_or(Ok(()), |(_, what)| bail!(*what))
}

pub(super) fn decompressed(file: File) -> io::Result<Content> {
    let mut file = BufReader::new(file);
    let start = file.fill_buf()?;
    Ok(if start.starts_with(&GZIP) {
        Content { bytes: Box::new(MultiGzDecoder::new(file)), is_verbatim: false }
    } else if start.starts_with(&ZSTD) {
        Content { bytes: Box::new(zstd::Decoder::with_buffer(file)?), is_verbatim: false }
    } else {
        Content { bytes: Box::new(file), is_verbatim: true }
    })
}

/// UTF-8 passes through untouched, so that a bad byte costs only its own record.
pub(super) fn text(file: File, options: &DecodeOptions) -> Result<Content> {
    let Content { bytes, is_verbatim } = decompressed(file)?;
    let mut bytes = BufReader::new(bytes);
    let marked = Encoding::for_bom(bytes.fill_buf()?).map(|(encoding, _)| encoding);
    Ok(match marked.or(encoding(options)?).filter(|it| *it != encoding_rs::UTF_8) {
        None => Content { bytes: Box::new(bytes), is_verbatim },
        encoding => {
            let decoded = DecodeReaderBytesBuilder::new().encoding(encoding).build(bytes);
            Content { bytes: Box::new(decoded), is_verbatim: false }
        }
    })
}
