//! Inputs and what they decode to, written out as text.

mod changes;
mod csv;
mod fuzz;
mod json;
mod random;

use arrow::util::display::{ArrayFormatter, FormatOptions};
use lakefeed_project::{ColumnType, Format};
use serde_json::{Value, json};

use crate::{DecodeOptions, Decoded, Framing, Message, Output, Records, TableDecoder, decoder};

fn options(mut settings: Value) -> DecodeOptions {
    settings["type"] = json!("http");
    let zone = settings["timezone"].as_str().unwrap_or("UTC").parse().unwrap();
    DecodeOptions::new("t", serde_json::from_value(settings).unwrap(), zone, ".".into()).unwrap()
}

/// Decodes each text as a file. A new decoder goes on from the stored state every time.
fn decode(settings: Value, texts: &[&str]) -> Vec<String> {
    let options = options(settings);
    let (mut state, mut lines) = (None, Vec::new());
    for text in texts.iter().map(|text| text.as_bytes()) {
        let (framing, header_len) = Framing::detect(options.format(), text, &options);
        let body = &text[header_len..];
        let ranges = framing.split(body, true).records;
        let records: Vec<&[u8]> = ranges.into_iter().map(|range| &body[range]).collect();
        if let Framing::Csv(dialect) = &framing {
            let mut table = TableDecoder::new("ods.t", &options, state.as_ref()).unwrap();
            lines.extend(describe(&table.csv(dialect, &records)));
            state = Some(table.state());
        } else {
            assert_ne!(options.format(), Format::Csv);
            let mut decoder = decoder(&options, state.as_ref()).unwrap();
            let messages: Vec<Message> = records.into_iter().map(Message::from).collect();
            lines.extend(describe(&decoder.decode(&messages).unwrap()));
            state = Some(decoder.state());
        }
    }
    lines
}

#[track_caller]
fn check(settings: Value, texts: &[&str], expected: &[&str]) {
    assert_lines(&decode(settings, texts), expected);
}

/// An expected line that ends in `...` need only match up to there.
#[track_caller]
fn assert_lines(found: &[String], expected: &[&str]) {
    let agrees = |(found, expected): (&String, &&str)| match expected.strip_suffix("...") {
        Some(start) => found.starts_with(start),
        None => found == expected,
    };
    let is_same = found.len() == expected.len() && found.iter().zip(expected).all(agrees);
    assert!(is_same, "found:\n{}\nexpected:\n{}", found.join("\n"), expected.join("\n"));
}

fn describe(decoded: &Decoded) -> Vec<String> {
    let mut lines = Vec::new();
    for (table, output) in &decoded.outputs {
        lines.extend((table != "ods.t").then(|| format!("{table}:")));
        match output {
            Output::Rows(records) => lines.extend(describe_rows(records)),
            Output::Define { key, .. } => lines.push(format!("key {}", key.join(", "))),
            Output::Retype { column, to } => {
                lines.push(format!("retype {column} {}", ColumnType(to.clone())));
            }
            Output::Truncate => lines.push("truncate".into()),
        }
    }
    lines.extend(decoded.rejects.iter().map(|it| format!("#{} {}", it.message, it.reason)));
    lines
}

fn describe_rows(Records { rows, deleted, unchanged }: &Records) -> Vec<String> {
    let fields = rows.schema_ref().fields();
    let types =
        fields.iter().map(|it| format!("{} {}", it.name(), ColumnType(it.data_type().clone())));
    let mut lines = vec![types.collect::<Vec<_>>().join(", ")];
    let style = FormatOptions::new().with_null("NULL");
    for row in 0..rows.num_rows() {
        let cells = fields.iter().zip(rows.columns()).map(|(field, array)| {
            array.to_data().validate_full().unwrap();
            match unchanged.iter().any(|(name, rows)| name == field.name() && rows.value(row)) {
                true => "UNCHANGED".into(),
                false => ArrayFormatter::try_new(array, &style).unwrap().value(row).to_string(),
            }
        });
        let sign =
            if deleted.as_ref().is_some_and(|rows| rows.value(row)) { "delete " } else { "" };
        lines.push(format!("{sign}{}", cells.collect::<Vec<_>>().join("|")));
    }
    lines
}
