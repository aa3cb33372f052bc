//! A file's content as plain UTF-8.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};

use anyhow::{Context, Result};
use encoding_rs::Encoding;
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;
use lakefeed_formats::DecodeOptions;

const GZIP: [u8; 2] = [0x1f, 0x8b];
const ZSTD: [u8; 4] = [0x28, 0xb5, 0x2f, 0xfd];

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
