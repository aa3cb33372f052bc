//! The forms of `ALTER TABLE` whose outcome can be told without reading the table again.

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;

use super::tokens::{Token, Tokens};
use super::types::Kind;
use crate::column::ColumnBuilder;
use crate::table::{Alteration, Shape};

const INDEXES: &str = "index key unique fulltext spatial foreign check";
const KEEPING_ROWS: &str = "alter algorithm lock comment auto_increment row_format key_block_size \
    stats_persistent stats_auto_recalc stats_sample_pages force enable disable default character \
    charset collate analyze optimize rebuild reorganize coalesce remove partition";

#[derive(Debug)]
pub enum Clause {
    KeepsRows,
    Add { name: String, definition: Definition },
    Drop { name: String },
    Change { from: String, to: String, definition: Option<Definition> },
}

#[derive(Debug)]
pub struct Definition {
    kind: Kind,
    /// Text of any length that is stored as it is given.
    free_text: bool,
    /// What existing rows get in a new column, if that is certain.
    initial: Option<ArrayRef>,
}

pub fn parse_clause(mut rest: Tokens) -> Option<Clause> {
    if rest.eat("add") {
        if rest.eat("constraint") {
            return rest.around("primary").1.0.is_empty().then_some(Clause::KeepsRows);
        }
        if rest.eat_any(INDEXES) || rest.eat("partition") {
            return Some(Clause::KeepsRows);
        }
        let name = column_name(&mut rest)?;
        Some(Clause::Add { name, definition: Definition::parse(rest)? })
    } else if rest.eat("drop") {
        if rest.eat_any(INDEXES) || rest.eat("constraint") {
            return Some(Clause::KeepsRows);
        }
        let name = column_name(&mut rest)?;
        rest.0.is_empty().then_some(Clause::Drop { name })
    } else if rest.eat("rename column") {
        let from = column_name(&mut rest)?;
        let to = rest.eat("to").then(|| column_name(&mut rest))??;
        Some(Clause::Change { from, to, definition: None })
    } else if rest.0.first()?.is_any("change modify") {
        let renames = rest.pop()?.is_any("change");
        let from = column_name(&mut rest)?;
        let to = if renames { column_name(&mut rest)? } else { from.clone() };
        Some(Clause::Change { from, to, definition: Some(Definition::parse(rest)?) })
    } else if rest.eat("engine") {
        rest.eat_symbol('=');
        rest.eat("innodb").then_some(Clause::KeepsRows)
    } else {
        (rest.eat_any(KEEPING_ROWS) || rest.eat("rename index") || rest.eat("rename key"))
            .then_some(Clause::KeepsRows)
    }
}

fn column_name(rest: &mut Tokens) -> Option<String> {
    rest.eat("column");
    if !rest.eat("if not exists") {
        rest.eat("if exists");
    }
    rest.name().map(str::to_owned)
}

impl Definition {
    fn parse(mut rest: Tokens) -> Option<Self> {
        let type_name = rest.name()?.to_lowercase();
        let (mut numbers, mut labels) = (Vec::new(), Vec::new());
        if rest.eat_symbol('(') {
            while !rest.eat_symbol(')') {
                match rest.pop()? {
                    Token::Word(digits) => numbers.extend(digits.parse::<u8>()),
                    Token::Text(label) => labels.push(label),
                    _ => {}
                }
            }
        }
        let kind = Kind::named(&type_name, &numbers, rest.eat("unsigned"))?;
        // A TIMESTAMP that does not say NULL may be given the present time.
        let (mut nullable, mut default) = (!matches!(kind, Kind::Timestamp { .. }), None);
        while !rest.0.is_empty() {
            if rest.eat("not null") {
                nullable = false;
            } else if rest.eat("null") {
                nullable = true;
            } else if rest.eat("default") {
                default = if rest.eat("null") { None } else { Some(literal(&mut rest)?) };
            } else if rest.eat("character set") || rest.eat_any("charset collate comment after") {
                rest.pop().filter(|value| !value.is_any("binary"))?;
            } else if !rest.eat_any("first visible invisible") {
                return None;
            }
        }
        let free_text = type_name == "varchar" || type_name.ends_with("text");
        let is_number = matches!(kind, Kind::Integer { .. } | Kind::Decimal(_));
        let implicit =
            || (is_number || free_text).then(|| if is_number { "0" } else { "" }.to_owned());
        // The server rounds, pads, trims or recodes other constants.
        let is_stored_as_written = |text: &String| match kind {
            Kind::Text => {
                let plain = text.is_ascii() && !text.contains('\\') && !text.ends_with(' ');
                // A number may be a label's place and not its text.
                let is_label = labels.contains(&text) && text.parse::<u64>().is_err();
                plain && (labels.is_empty() || is_label)
            }
            Kind::Double => numbers.is_empty(),
            Kind::DateTime { .. } => !text.contains('.'),
            _ => is_number || kind == Kind::Date,
        };
        let mut column = ColumnBuilder::new(&kind.data_type());
        let initial = if nullable && default.is_none() {
            column.null();
            column.finish().ok()
        } else {
            let text = default.or_else(implicit).filter(is_stored_as_written);
            let value = text
                .and_then(|text| column.parse(text.as_bytes()).and_then(|()| column.finish()).ok());
            value.filter(|value| value.null_count() == 0)
        };
        Some(Self { kind, free_text, initial })
    }

    /// Whether a strict server keeps each value of type `old` as it is, or else fails.
    fn keeps(&self, old: &DataType) -> bool {
        match (old, self.kind) {
            (DataType::Int32 | DataType::Int64, Kind::Integer { .. } | Kind::Decimal(_)) => true,
            (DataType::Decimal128(_, scale), Kind::Decimal(new)) => new.scale as i8 >= *scale,
            (DataType::Utf8, Kind::Text) => self.free_text,
            (_, Kind::Integer { .. } | Kind::Date | Kind::DateTime { digits: 6 }) => {
                *old == self.kind.data_type()
            }
            _ => false,
        }
    }
}

fn literal(rest: &mut Tokens) -> Option<String> {
    if rest.eat("true") {
        return Some("1".to_owned());
    }
    if rest.eat("false") {
        return Some("0".to_owned());
    }
    if let [Token::Text(text), ..] = rest.0 {
        return rest.pop().map(|_| text.clone());
    }
    // Quotes would keep leading zeros in a text column, but a number loses them.
    let sign = if rest.eat_symbol('-') { "-" } else { "" };
    let whole: u64 = rest.name()?.parse().ok()?;
    if !rest.eat_symbol('.') {
        return Some(format!("{sign}{whole}"));
    }
    let fraction =
        rest.name().filter(|digits| digits.bytes().all(|digit| digit.is_ascii_digit()))?;
    Some(format!("{sign}{whole}.{fraction}"))
}

/// The shapes that a table passes through: without dropped columns, with changed ones, and with
/// added ones. In this order a name that is dropped and added again starts empty.
pub fn steps(old: &Shape, clauses: &[Clause], strict: bool) -> Option<[(Shape, Alteration); 3]> {
    let find = |shape: &Shape, name: &str| {
        shape.columns.iter().position(|column| column.name.to_lowercase() == name.to_lowercase())
    };
    let mut dropped = old.clone();
    for clause in clauses {
        if let Clause::Drop { name } = clause
            && let Some(index) = find(&dropped, name)
        {
            let column = dropped.columns.remove(index);
            (!dropped.key.contains(&column.name)).then_some(())?;
        }
    }
    let (mut changed, mut renames) = (dropped.clone(), Alteration::default());
    for clause in clauses {
        let Clause::Change { from, to, definition } = clause else { continue };
        // An excluded column is unknown here, and so is what would appear under its new name.
        let Some(index) = find(&dropped, from) else {
            (from == to).then_some(())?;
            continue;
        };
        let column = &mut changed.columns[index];
        if let Some(definition) = definition {
            (strict && column.encoding.is_empty() && definition.keeps(&column.data_type))
                .then_some(())?;
            column.data_type = definition.kind.data_type();
        }
        if column.name != *to {
            find(&dropped, to).is_none_or(|other| other == index).then_some(())?;
            let from = std::mem::replace(&mut column.name, to.clone());
            changed
                .key
                .iter_mut()
                .filter(|name| **name == from)
                .for_each(|name| name.clone_from(to));
            renames.renamed.push((from, to.clone()));
        }
    }
    let (mut added, mut fills) = (changed.clone(), Alteration::default());
    for clause in clauses {
        if let Clause::Add { name, definition } = clause
            && find(&added, name).is_none()
        {
            added.columns.push(definition.kind.column(name));
            fills.filled.push((name.clone(), definition.initial.clone()?));
        }
    }
    Some([(dropped, Alteration::default()), (changed, renames), (added, fills)])
}

#[cfg(test)]
mod tests {
    use arrow::util::display::array_value_to_string;

    use super::*;
    use crate::mysql::tokens::tokenize;

    /// The columns after altering `(id int primary key, note text)`, or `copy`.
    fn outcome(text: &str) -> String {
        let id = Kind::Integer { bytes: 4, unsigned: false }.column("id");
        let old = Shape { columns: vec![id, Kind::Text.column("note")], key: vec!["id".into()] };
        let clauses: Option<Vec<_>> = Tokens(&tokenize(text, 0)).list().map(parse_clause).collect();
        let Some([_, _, (shape, how)]) = clauses.and_then(|clauses| steps(&old, &clauses, true))
        else {
            return "copy".into();
        };
        let columns = shape.columns.iter().map(|column| {
            match how.filled.iter().find(|fill| fill.0 == column.name) {
                Some((name, value)) if value.is_null(0) => format!("{name}=NULL"),
                Some((name, value)) => {
                    format!("{name}={}", array_value_to_string(value, 0).unwrap())
                }
                None => column.name.clone(),
            }
        });
        columns.collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn follows_only_what_is_certain() {
        for (text, expected) in [
            (
                "add a int, add column b decimal(5,2) not null default -1.5 after id",
                "id note a=NULL b=-1.50",
            ),
            ("add a varchar(300) not null, add b bool default true", "id note a= b=1"),
            ("add a enum('x','y') default 'y' comment 'z'", "id note a=y"),
            ("add a enum('x','y') default 'Y'", "copy"),
            ("add a enum('2','1') default 1", "copy"),
            ("add a decimal(5,2) default 1.005", "copy"),
            ("add a int default 1.5", "copy"),
            ("add a datetime default current_timestamp", "copy"),
            ("add a timestamp", "copy"),
            ("add a int as (id + 1)", "copy"),
            ("add a int auto_increment unique", "copy"),
            ("add note int, drop note", "id note=NULL"),
            ("drop primary key", "copy"),
            ("drop id", "copy"),
            ("rename column NOTE to remark, modify id bigint not null", "id remark"),
            ("rename column id to note, rename column note to id", "copy"),
            ("modify note char(5)", "copy"),
            ("modify id varchar(20)", "copy"),
            ("engine = blackhole", "copy"),
        ] {
            assert_eq!(outcome(text), expected, "{text}");
        }
    }
}
