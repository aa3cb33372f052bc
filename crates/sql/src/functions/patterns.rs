//! Date patterns as Postgres (`YYYY-MM-DD HH24:MI`) and Spark (`yyyy-MM-dd HH:mm`) write them.
//! DataFusion knows only `strftime` patterns, and would print the others as they stand.

use datafusion::common::ScalarValue;
use datafusion::logical_expr::Expr;
use datafusion::logical_expr::expr::ScalarFunction;

/// A longer field comes before any field that it starts with.
#[rustfmt::skip]
const POSTGRES: &[(&str, &str)] = &[
    ("YYYY", "%Y"), ("IYYY", "%G"), ("YY", "%y"), ("FMMONTH", "%B"), ("MONTH", "%B"), ("MON", "%b"),
    ("FMMM", "%-m"), ("MM", "%m"), ("DDD", "%j"), ("FMDD", "%-d"), ("DD", "%d"), ("FMDAY", "%A"),
    ("DAY", "%A"), ("DY", "%a"), ("HH24", "%H"), ("HH12", "%I"), ("HH", "%I"), ("MI", "%M"),
    ("SS", "%S"), ("MS", "%3f"), ("US", "%6f"), ("AM", "%p"), ("PM", "%p"), ("IW", "%V"),
    ("ID", "%u"), ("TZ", "%Z"), ("OF", "%:z"), ("Q", "%q"),
];
#[rustfmt::skip]
const SPARK: &[(&str, &str)] = &[
    ("yyyy", "%Y"), ("yy", "%y"), ("MMMM", "%B"), ("MMM", "%b"), ("MM", "%m"), ("M", "%-m"),
    ("DDD", "%j"), ("dd", "%d"), ("d", "%-d"), ("EEEE", "%A"), ("EEE", "%a"), ("E", "%a"),
    ("HH", "%H"), ("H", "%-H"), ("hh", "%I"), ("h", "%-I"), ("mm", "%M"), ("ss", "%S"),
    ("SSSSSS", "%6f"), ("SSS", "%3f"), ("a", "%p"), ("XXX", "%:z"), ("Z", "%z"), ("Q", "%q"),
];

/// Rewrites the literal patterns of a call that formats or parses dates.
pub(crate) fn translate(mut call: ScalarFunction) -> ScalarFunction {
    if matches!(call.name(), "to_char" | "to_date") || call.name().starts_with("to_timestamp") {
        for argument in call.args.iter_mut().skip(1) {
            if let Expr::Literal(ScalarValue::Utf8(Some(pattern)), _) = argument
                && !pattern.contains('%')
            {
                *pattern = to_strftime(pattern);
            }
        }
    }
    call
}

fn to_strftime(pattern: &str) -> String {
    let has = |text: &str, fields: &[&str]| fields.iter().any(|field| text.contains(field));
    // Postgres ignores case, so `yyyy-mm-dd` is its pattern too; Spark's `mm` are minutes.
    let postgres = has(&pattern.to_ascii_uppercase(), &["HH24", "HH12", "MI", "MON", "DY", "DAY"])
        || has(pattern, &["YY", "DD", "IW", "FM"])
        || (pattern.contains("mm") && !has(pattern, &["H", "h", "MM", "ss"]));
    let (fields, quote) = if postgres { (POSTGRES, '"') } else { (SPARK, '\'') };
    let mut translated = String::new();
    let (mut rest, mut quoted) = (pattern, false);
    while let Some(first) = rest.chars().next() {
        let starts_rest = |field: &str| {
            let head = rest.get(..field.len());
            head.is_some_and(|head| head == field || postgres && head.eq_ignore_ascii_case(field))
        };
        if let Some((field, code)) = fields.iter().find(|(f, _)| !quoted && starts_rest(f)) {
            translated.push_str(code);
            rest = &rest[field.len()..];
            continue;
        }
        if first == quote {
            quoted = !quoted;
        } else {
            translated.push(first);
        }
        rest = &rest[first.len_utf8()..];
    }
    translated
}
