//! The event that describes a table before its rows. With `binlog_row_metadata = FULL` it says all
//! that decoding needs, as of the time of the rows.

use anyhow::{Context, Result, bail, ensure};

use super::charset::{Charset, Charsets};
use super::reader::Reader;
use super::temporal::fraction_layout;
use super::types::{Kind, code};
use crate::table::{Shape, TableName};

/// The kinds of optional metadata.
mod field {
    pub const SIGNEDNESS: usize = 1;
    pub const DEFAULT_COLLATION: usize = 2;
    pub const COLLATIONS: usize = 3;
    pub const NAMES: usize = 4;
    pub const SET_LABELS: usize = 5;
    pub const ENUM_LABELS: usize = 6;
    pub const KEY: usize = 8;
    pub const PREFIX_KEY: usize = 9;
    pub const DEFAULT_LABEL_COLLATION: usize = 10;
    pub const LABEL_COLLATIONS: usize = 11;
    pub const COUNT: usize = 12;
}

pub struct LoggedColumn {
    pub name: String,
    pub kind: Kind,
    pub charset: Charset,
    pub size: Size,
    pub form: Form,
    in_key: bool,
}

#[derive(Clone, Copy)]
pub enum Size {
    Fixed(usize),
    /// The value follows its length, which takes this many bytes.
    Prefixed(usize),
}

/// What stands between the logged bytes and the value.
pub enum Form {
    Plain,
    /// BINARY of this length, logged without its trailing zero bytes.
    Padded(usize),
    Enum(Vec<String>),
    Set(Vec<String>),
    Compressed,
}

/// The table that a map is about, and the rest of the event.
pub fn read_name(body: &[u8]) -> Result<(TableName, Reader<'_>)> {
    let mut reader = Reader(body).at(8)?;
    let mut name = || -> Result<String> {
        let name = String::from_utf8_lossy(reader.prefixed(1)?).into_owned();
        reader.byte()?;
        Ok(name)
    };
    Ok((TableName { schema: name()?, name: name()? }, reader))
}

pub fn read_columns(
    mut event: Reader,
    charsets: &Charsets,
    mariadb: bool,
) -> Result<Vec<LoggedColumn>> {
    let types = event.packed_bytes()?;
    let mut details = Reader(event.packed_bytes()?);
    event.take(types.len().div_ceil(8))?;
    let mut fields = [Reader(&[]); field::COUNT];
    while !event.is_empty() {
        let (kind, bytes) = (event.byte()?, event.packed_bytes()?);
        if let Some(field) = fields.get_mut(usize::from(kind)) {
            *field = Reader(bytes);
        }
    }
    ensure!(
        !fields[field::NAMES].is_empty(),
        "its rows were logged without binlog_row_metadata = FULL"
    );
    let mut metadata = Metadata { fields, charsets, mariadb, numbers: 0, texts: 0, labelled: 0 };
    let mut columns: Vec<_> =
        types.iter().map(|&code| metadata.column(code, &mut details)).collect::<Result<_>>()?;
    for (mut key, has_lengths) in [(fields[field::KEY], false), (fields[field::PREFIX_KEY], true)] {
        while !key.is_empty() {
            columns.get_mut(key.packed()?).context("its key names no column")?.in_key = true;
            if has_lengths {
                key.packed()?;
            }
        }
    }
    Ok(columns)
}

/// The shape that the catalog gives for the same table. `known` tells the disguised types.
pub fn shape_of(columns: &mut [LoggedColumn], known: &Shape) -> Shape {
    let mut shape = Shape::default();
    // The server adds these for indexes on expressions and on long values.
    let hidden = |name: &str| name.starts_with("!hidden!") || name.starts_with("DB_ROW_HASH_");
    for column in columns.iter_mut().filter(|column| !hidden(&column.name)) {
        if let Form::Padded(_) = column.form {
            let disguised =
                known.index_of(&column.name).map(|index| &known.columns[index].encoding);
            column.kind =
                disguised.and_then(|name| Kind::named(name, &[], false)).unwrap_or(Kind::Bytes);
        }
        shape.columns.push(column.kind.column(&column.name));
        shape.key.extend(column.in_key.then(|| column.name.clone()));
    }
    shape
}

/// Each field lists only the columns of some types, so those seen so far are counted.
struct Metadata<'a> {
    fields: [Reader<'a>; field::COUNT],
    charsets: &'a Charsets,
    mariadb: bool,
    numbers: usize,
    texts: usize,
    labelled: usize,
}

impl Metadata<'_> {
    fn column(&mut self, code: u8, details: &mut Reader) -> Result<LoggedColumn> {
        let name = String::from_utf8_lossy(self.fields[field::NAMES].packed_bytes()?).into_owned();
        let (kind, size) = (Kind::Bytes, Size::Fixed(0));
        let mut column = LoggedColumn {
            name,
            kind,
            charset: Charset::Binary,
            size,
            form: Form::Plain,
            in_key: false,
        };
        if let Some((kind, bytes)) = self.fixed_size(code, details)? {
            return Ok(LoggedColumn { kind, size: Size::Fixed(bytes), ..column });
        }
        let length_prefix = |most_bytes| Size::Prefixed(if most_bytes > 255 { 2 } else { 1 });
        column.size = match code {
            code::VARCHAR | code::COMPRESSED_VARCHAR => length_prefix(details.uint(2)? as usize),
            code::BLOB | code::COMPRESSED_BLOB | code::GEOMETRY | code::VECTOR | code::JSON => {
                Size::Prefixed(details.byte()?.into())
            }
            code::CHAR => match details.array()? {
                [real @ (code::ENUM | code::SET), bytes] => {
                    let form = self.labels(real)?;
                    return Ok(LoggedColumn {
                        kind: Kind::Text,
                        size: Size::Fixed(bytes.into()),
                        form,
                        ..column
                    });
                }
                // Two more bits of the length are folded into the type.
                [real, low] => {
                    let length = usize::from(real & 0x30 ^ 0x30) << 4 | usize::from(low);
                    column.form = Form::Padded(length);
                    length_prefix(length)
                }
            },
            _ => bail!("its column {} has the unsupported type {code}", column.name),
        };
        match code {
            code::JSON => column.kind = Kind::Json,
            code::GEOMETRY if !self.mariadb => {}
            _ => {
                self.texts += 1;
                column.charset =
                    self.charset(field::DEFAULT_COLLATION, field::COLLATIONS, self.texts - 1)?;
            }
        }
        if !matches!(column.charset, Charset::Binary) {
            (column.kind, column.form) = (Kind::Text, Form::Plain);
        }
        if matches!(code, code::COMPRESSED_VARCHAR | code::COMPRESSED_BLOB) {
            column.form = Form::Compressed;
        }
        Ok(column)
    }

    fn fixed_size(&mut self, code: u8, details: &mut Reader) -> Result<Option<(Kind, usize)>> {
        let (kind, bytes) = match code {
            code::TINYINT => self.integer(1)?,
            code::SMALLINT => self.integer(2)?,
            code::MEDIUMINT => self.integer(3)?,
            code::INT => self.integer(4)?,
            code::BIGINT => self.integer(8)?,
            code::FLOAT => (Kind::Float, details.byte()?.into()),
            code::DOUBLE => (Kind::Double, details.byte()?.into()),
            code::DECIMAL => {
                let [precision, scale] = details.array()?;
                (Kind::decimal(precision, scale), super::decimal::packed_bytes(precision, scale))
            }
            code::YEAR => (Kind::Year, 1),
            code::DATE => (Kind::Date, 3),
            code::BIT => {
                let [odd_bits, whole_bytes] = details.array()?;
                let bits = whole_bytes.saturating_mul(8).saturating_add(odd_bits);
                (Kind::Bit { bits }, bits.div_ceil(8).into())
            }
            code::TIME | code::TIMESTAMP | code::DATETIME => {
                let digits = details.byte()?;
                let (kind, bytes) = match code {
                    code::TIME => (Kind::Time { digits }, 3),
                    code::TIMESTAMP => (Kind::Timestamp { digits }, 4),
                    _ => (Kind::DateTime { digits }, 5),
                };
                (kind, bytes + fraction_layout(digits).0)
            }
            _ => return Ok(None),
        };
        if matches!(code, code::FLOAT | code::DOUBLE | code::DECIMAL | code::YEAR) {
            self.numbers += 1;
        }
        Ok(Some((kind, bytes)))
    }

    fn integer(&mut self, bytes: usize) -> Result<(Kind, usize)> {
        let signs = self.fields[field::SIGNEDNESS].at(self.numbers / 8)?.byte()?;
        let unsigned = signs & (0x80 >> (self.numbers % 8)) != 0;
        self.numbers += 1;
        Ok((Kind::Integer { bytes, unsigned }, bytes))
    }

    fn labels(&mut self, code: u8) -> Result<Form> {
        let charset =
            self.charset(field::DEFAULT_LABEL_COLLATION, field::LABEL_COLLATIONS, self.labelled)?;
        self.labelled += 1;
        let list = &mut self.fields
            [if code == code::ENUM { field::ENUM_LABELS } else { field::SET_LABELS }];
        let mut scratch = String::new();
        let labels = (0..list.packed()?)
            .map(|_| Ok(charset.decode(list.packed_bytes()?, &mut scratch).to_owned()))
            .collect::<Result<_>>()?;
        Ok(if code == code::ENUM { Form::Enum(labels) } else { Form::Set(labels) })
    }

    /// Collations come either as a list, or as a default and its exceptions.
    fn charset(&mut self, default: usize, list: usize, index: usize) -> Result<Charset> {
        let mut exceptions = self.fields[default];
        if exceptions.is_empty() {
            return self.charsets.of_collation(self.fields[list].packed()?);
        }
        let mut collation = exceptions.packed()?;
        while !exceptions.is_empty() {
            let (column, own) = (exceptions.packed()?, exceptions.packed()?);
            if column == index {
                collation = own;
            }
        }
        self.charsets.of_collation(collation)
    }
}
