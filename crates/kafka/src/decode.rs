//! Messages into deliveries, and dead letters back into messages.

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use lakefeed_formats::{DecodeOptions, Decoder, Message};
use lakefeed_project::Format;
use lakefeed_sources::{Checkpoint, DeadLetter, Delivery, SourceState};

const DECODER_STATE: &str = "decoder";

/// The context of a dead letter whose `raw` is a tombstone's key.
const TOMBSTONE: &str = "tombstone";
/// What leads the context of one that needs its key to be read again.
const KEY_PREFIX: &str = "key ";
/// A zero byte and a schema id, which Confluent's JSON serializer puts before the text.
const JSON_HEADER_BYTES: usize = 5;

pub(crate) struct MessageDecoder {
    decoder: Box<dyn Decoder>,
    is_json: bool,
    reads_keys: bool,
}

impl MessageDecoder {
    pub fn new(options: &DecodeOptions, state: &SourceState) -> Result<Self> {
        Ok(Self {
            decoder: lakefeed_formats::decoder(options, state.get(DECODER_STATE))?,
            is_json: !matches!(options.format(), Format::Avro | Format::Protobuf),
            reads_keys: options.format() == Format::Debezium,
        })
    }

    /// Whether it stands where one made from this state would.
    pub fn is_at(&self, state: &SourceState) -> bool {
        state.get(DECODER_STATE) == Some(&self.decoder.state())
    }

    /// The delivery's checkpoint holds what the decoder has learned.
    pub fn decode(
        &mut self,
        messages: &[Message],
        position: impl Fn(usize) -> String,
    ) -> Result<Delivery> {
        let is_framed = |message: &Message| message.value.or(message.key).is_some_and(has_header);
        let decoded = if self.is_json && messages.iter().any(is_framed) {
            self.decoder.decode(&messages.iter().map(without_headers).collect::<Vec<_>>())?
        } else {
            self.decoder.decode(messages)?
        };
        let mut delivery = Delivery::default();
        delivery.add_decoded(decoded, None, |index| {
            let (raw, context) = match messages[index] {
                Message { key, value: None } => (key.unwrap_or_default(), Some(TOMBSTONE.into())),
                Message { key, value: Some(value) } => {
                    let key = key.filter(|_| self.reads_keys);
                    (value, key.map(|key| format!("{KEY_PREFIX}{}", BASE64_STANDARD.encode(key))))
                }
            };
            let (position, raw) = (position(index), raw.to_vec().into());
            DeadLetter { position, raw, context, ..DeadLetter::default() }
        });
        delivery.checkpoint = Some(self.checkpoint());
        Ok(delivery)
    }

    pub fn checkpoint(&self) -> Checkpoint {
        let state = [(DECODER_STATE.into(), Some(self.decoder.state()))].into();
        Checkpoint { state, ..Checkpoint::default() }
    }

    pub fn replay(&mut self, letters: &[DeadLetter]) -> Result<Delivery> {
        let key = |letter: &DeadLetter| {
            let key = letter.context.as_ref().and_then(|context| context.strip_prefix(KEY_PREFIX));
            key.map(|key| BASE64_STANDARD.decode(key)).transpose()
        };
        let keys = letters.iter().map(key).collect::<Result<Vec<_>, _>>()?;
        let messages =
            letters.iter().zip(&keys).map(|(letter, key)| match letter.context.as_deref() {
                Some(TOMBSTONE) => Message { key: Some(&letter.raw), value: None },
                _ => Message { key: key.as_deref(), value: Some(&letter.raw) },
            });
        self.decode(&messages.collect::<Vec<_>>(), |index| letters[index].position.clone())
    }
}

fn has_header(bytes: &[u8]) -> bool {
    bytes.first() == Some(&0) && bytes.get(JSON_HEADER_BYTES) == Some(&b'{')
}

fn without_headers<'a>(message: &Message<'a>) -> Message<'a> {
    let text =
        |bytes: &'a [u8]| if has_header(bytes) { &bytes[JSON_HEADER_BYTES..] } else { bytes };
    Message { key: message.key.map(text), value: message.value.map(text) }
}
