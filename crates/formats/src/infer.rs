//! How a shape grows to fit a value, and what is said of a value that it cannot grow to fit.

use lakefeed_project::ColumnType;

use crate::column::Summary;
use crate::number::{MOST_DIGITS, Number, SHORT_DIGITS, plain_spelling};
use crate::scalar::{Style, boolean, reads_as_number};
use crate::shape::{Kind, Node, Spelling};
use crate::time::{Moment, is_ambiguous_date};
use crate::types::DOUBLE_DIGITS;

/// Fields of a table at all depths.
pub(crate) const MOST_FIELDS: usize = 2000;
const DEEPEST_NESTING: usize = 32;
/// Amounts have no more decimals than this. Long fractions are printed doubles.
const AMOUNT_SCALE: i64 = 9;
const QUOTED_BYTES: usize = 60;
const DOUBT_SAMPLE: usize = 100;

/// Why a record does not fit the shape.
#[derive(Debug)]
pub(crate) struct Misfit {
    /// The indexes of the children that lead to the field, innermost first.
    pub path: Vec<usize>,
    pub cause: Cause,
}

#[derive(Debug)]
pub(crate) enum Cause {
    /// No shape would help.
    Malformed(String),
    /// An object has fields that the shape lacks, which are among these.
    Fields(Vec<String>),
    Value(Found, Vec<u8>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Found {
    Boolean,
    Number,
    String,
    List,
    Object,
}

pub(crate) type Fit<T = ()> = Result<T, Box<Misfit>>;

impl Misfit {
    #[cold]
    pub fn new(cause: Cause) -> Box<Self> {
        Box::new(Self { path: Vec::new(), cause })
    }

    #[cold]
    pub fn malformed(reason: impl Into<String>) -> Box<Self> {
        Self::new(Cause::Malformed(reason.into()))
    }

    #[cold]
    pub fn value(found: Found, text: &[u8]) -> Box<Self> {
        Self::new(Cause::Value(found, text.to_vec()))
    }

    #[cold]
    pub fn within(mut self: Box<Self>, child: usize) -> Box<Self> {
        self.path.push(child);
        self
    }

    /// The reason for people, and the field at fault.
    pub fn explain(&self, root: &Node, style: &Style) -> (String, Option<String>) {
        let (mut node, mut names) = (root, Vec::new());
        for index in self.path.iter().rev() {
            let is_named = node.kind == Kind::Struct;
            node = &node.children[*index];
            names.extend(is_named.then_some(node.name.as_str()));
        }
        let field = (!names.is_empty()).then(|| names.join("."));
        let reason = match &self.cause {
            Cause::Malformed(reason) => reason.clone(),
            Cause::Fields(_) => format!(
                "the table would have over {MOST_FIELDS} fields; \
                 declare an object with ever new keys as a map or as json under `columns`"
            ),
            Cause::Value(..) if self.path.len() >= DEEPEST_NESTING => {
                format!("nested over {DEEPEST_NESTING} deep; declare it as json under `columns`")
            }
            Cause::Value(found, text) => node.explain(*found, text, style),
        };
        match field {
            Some(field) => (format!("field `{field}`: {reason}"), Some(field)),
            None => (reason, None),
        }
    }
}

impl Node {
    /// A quick test of whether [`Self::widen`] is worth copying the shape for.
    pub fn may_widen(&self, misfit: &Misfit, style: &Style) -> bool {
        let node = misfit.path.iter().rev().fold(self, |node, index| &node.children[*index]);
        match &misfit.cause {
            Cause::Malformed(_) => false,
            Cause::Fields(sources) => {
                self.size() + node.count_new(sources) <= MOST_FIELDS
                    || (!misfit.path.is_empty() && node.is_open())
            }
            Cause::Value(found, text) => {
                misfit.path.len() < DEEPEST_NESTING
                    && node.children.is_empty()
                    && node.clone().widen_value(*found, text, style)
            }
        }
    }

    /// Changes the shape one step towards the misfit, if that loses nothing.
    pub fn widen(&mut self, misfit: &Misfit, style: &Style) -> bool {
        if !self.may_widen(misfit, style) {
            return false;
        }
        let size = self.size();
        let node = misfit.path.iter().rev().fold(self, |node, index| &mut node.children[*index]);
        match &misfit.cause {
            Cause::Value(found, text) => return node.widen_value(*found, text, style),
            Cause::Fields(sources) if size + node.count_new(sources) <= MOST_FIELDS => {
                sources.iter().for_each(|source| _ = node.bind(source));
            }
            // Its keys are data, not names.
            _ => node.become_like(&Self { spelling: Spelling::AnyJson, ..Self::of(Kind::Text) }),
        }
        true
    }

    fn count_new(&self, sources: &[String]) -> usize {
        if sources.len() > MOST_FIELDS {
            return sources.len();
        }
        sources.iter().filter(|source| self.find(source).is_none()).count()
    }

    /// Whether all its values can still be read again in another type.
    fn is_open(&self) -> bool {
        !self.fixed && self.settled == Kind::Unknown
    }

    fn widen_value(&mut self, found: Found, text: &[u8], style: &Style) -> bool {
        if self.fixed {
            return false;
        }
        let untyped = matches!(self.kind, Kind::Unknown | Kind::Blank);
        let kind = match found {
            Found::Boolean if untyped => Some(Kind::Boolean),
            Found::Object if untyped => Some(Kind::Struct),
            Found::List if untyped => {
                self.children = vec![Self { name: "element".into(), ..Self::default() }];
                Some(Kind::List)
            }
            Found::Number => Number::parse(text).and_then(|number| self.kind_for_number(&number)),
            Found::String if style.is_textual() => self.kind_for_cell(text, style),
            Found::String if untyped || self.is_dated() => {
                self.kind_for_moment(text, style).or(self.is_open().then_some(Kind::Text))
            }
            _ => None,
        };
        kind.is_some_and(|kind| std::mem::replace(&mut self.kind, kind) != kind)
    }

    fn is_dated(&self) -> bool {
        matches!(self.kind, Kind::Date | Kind::Timestamp | Kind::Instant)
    }

    /// Kinds go from bigint through decimal(18) to double or decimal(38), and last to text.
    fn kind_for_number(&mut self, number: &Number) -> Option<Kind> {
        let (digits, scale) = match self.kind {
            Kind::Unknown | Kind::Blank | Kind::Int32
                if number.is_plain_integer() && number.integer().is_some() =>
            {
                return Some(Kind::Int64);
            }
            Kind::Unknown | Kind::Blank | Kind::Int32 | Kind::Int64 => (0, 0),
            Kind::Decimal(digits, scale) => (digits, scale),
            Kind::Float64 if self.settled != Kind::Float64 => {
                self.exact = true;
                (MOST_DIGITS, self.settled_scale())
            }
            _ => return None,
        };
        let whole = number.whole_digits().max(self.whole_digits.into());
        let written = number.written_scale.min(AMOUNT_SCALE);
        let scale = number.scale().max(written).max(scale.into());
        let is_long = whole + scale > SHORT_DIGITS.into();
        let looks_printed = (number.scale() > AMOUNT_SCALE
            && (is_long || number.digits >= DOUBLE_DIGITS.into()))
            || (number.has_exponent && is_long);
        let is_exact = self.exact || self.spelling == Spelling::ScaleAndValue;
        let stored_survive = self.whole_digits + self.settled_scale() <= DOUBLE_DIGITS;
        if looks_printed && !is_exact && stored_survive && number.surviving_double().is_some() {
            return Some(Kind::Float64);
        }
        let wider = if is_long { MOST_DIGITS } else { digits.max(SHORT_DIGITS) };
        let kind = Kind::Decimal(wider, scale.min(MOST_DIGITS.into()) as u8);
        if whole + scale <= MOST_DIGITS.into() && kind != self.kind {
            return Some(kind);
        }
        self.is_open().then(|| {
            if self.spelling == Spelling::Plain {
                self.spelling = Spelling::AnyJson;
            }
            Kind::Text
        })
    }

    fn settled_scale(&self) -> u8 {
        if let Kind::Decimal(_, scale) = self.settled { scale } else { 0 }
    }

    fn kind_for_moment(&self, text: &[u8], style: &Style) -> Option<Kind> {
        let moment = style.moment(text, false).filter(|moment| !moment.finer)?;
        match (self.kind, moment.has_clock, moment.offset_seconds) {
            (Kind::Unknown | Kind::Blank, false, _) => Some(Kind::Date),
            (Kind::Unknown | Kind::Blank, true, Some(_)) => Some(Kind::Instant),
            (Kind::Unknown | Kind::Blank | Kind::Date, true, None) => Some(Kind::Timestamp),
            _ => None,
        }
    }

    fn kind_for_cell(&mut self, cell: &[u8], style: &Style) -> Option<Kind> {
        let text = cell.trim_ascii();
        let plain = plain_spelling(text, style.has_decimal_comma(), false).unwrap_or_default();
        let number = Number::parse(&plain);
        let typed = self.kind_for_moment(text, style).or_else(|| match number {
            Some(number) if reads_as_number(&number, &plain) => self.kind_for_number(&number),
            _ if matches!(self.kind, Kind::Unknown | Kind::Blank) => {
                boolean(text, false).map(|_| Kind::Boolean)
            }
            _ => None,
        });
        if typed.is_some() {
            return typed;
        }
        // Stored integers print as they were written, so a column of codes can still be text.
        let is_code = number.is_some_and(|number| number.padded && number.is_plain_integer());
        let may_be_text = self.is_open() || is_code && self.settled == Kind::Int64;
        if !may_be_text {
            return None;
        }
        self.doubt = (!is_code).then(|| text.to_vec());
        Some(Kind::Text)
    }

    /// Records that values were handed on, after which only their known range may change a type.
    pub fn settle(&mut self, summary: &Summary) {
        if summary.has_values {
            if self.kind == Kind::Blank {
                self.kind = Kind::Text;
            }
            self.settled = self.kind;
        } else if self.settled != Kind::Unknown {
            self.settled = self.kind;
        }
        self.whole_digits = self.whole_digits.max(summary.whole_digits);
        self.children.iter_mut().zip(&summary.children).for_each(|(node, of)| node.settle(of));
    }

    fn explain(&self, found: Found, text: &[u8], style: &Style) -> String {
        let wanted = self.data_type().map_or("an object".into(), |it| ColumnType(it).to_string());
        let value = match found {
            Found::List => "a list".into(),
            Found::Object => "an object".into(),
            Found::Boolean => "a boolean".into(),
            Found::Number => format!("the number {}", quoted(text)),
            Found::String if style.is_textual() => quoted(text),
            Found::String => format!("the string {}", quoted(text)),
        };
        let is_time = self.is_dated() || self.kind == Kind::Time;
        let advice = match spelling_advice(text.trim_ascii()) {
            _ if is_time && Number::parse(text).is_some() => match self.fixed {
                true => "; say under `epochs` what the number counts, such as `ms` or `excel`",
                false => "; declare the column, and say under `epochs` what the number counts",
            },
            Some(advice) if self.kind != Kind::Text => &format!("; {advice}"),
            _ if self.fixed => "",
            _ => "; the type comes from other records, and `columns` can declare another",
        };
        format!("expected {wanted}, found {value}{advice}")
    }
}

/// What to tell of a column that `culprit` made text, if its `values` look like another type.
pub(crate) fn doubt<'a>(culprit: &[u8], values: impl Iterator<Item = &'a str>) -> Option<String> {
    let is_typed = |text: &[u8]| {
        Moment::iso(text).is_some() || Number::parse(text).is_some_and(|number| !number.padded)
    };
    let typed: Vec<bool> = values.take(DOUBT_SAMPLE).map(|it| is_typed(it.as_bytes())).collect();
    let is_odd = 2 * typed.iter().filter(|typed| **typed).count() >= typed.len().max(1);
    let general = "if it means NULL, list it under `nulls` and run `lakefeed resync`";
    let advice = spelling_advice(culprit).or(is_odd.then_some(general))?;
    Some(format!("{}: {advice}", quoted(culprit)))
}

/// For text that is probably a date or a number, what would have it read as one.
fn spelling_advice(text: &[u8]) -> Option<&'static str> {
    let is_number = |comma| {
        plain_spelling(text, comma, true).is_some_and(|plain| Number::parse(&plain).is_some())
    };
    if is_ambiguous_date(text) {
        Some("this date can be read in two ways; set `date_format`, such as \"%d/%m/%Y\"")
    } else if Number::parse(text).is_none() && (is_number(true) || is_number(false)) {
        Some(
            "to read it as a number, declare the column's type; set `decimal_comma` if it has a comma",
        )
    } else {
        None
    }
}

pub(crate) fn quoted(text: &[u8]) -> String {
    let shown = String::from_utf8_lossy(&text[..text.len().min(QUOTED_BYTES)]);
    let shown = shown.replace(char::is_control, " ");
    format!("`{shown}{}`", if text.len() > QUOTED_BYTES { "..." } else { "" })
}
