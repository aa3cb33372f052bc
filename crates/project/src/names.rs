/// The name that a column or table from outside gets in the lake.
///
/// It is lower-cased, and each space or punctuation mark becomes `_`. Letters of any script stay.
pub fn normalize_name(name: &str) -> String {
    let mut normal = String::with_capacity(name.len());
    for character in name.trim().chars() {
        if is_separator(character) {
            normal.push('_');
        } else {
            normal.extend(character.to_lowercase());
        }
    }
    if normal.is_empty() {
        normal.push('_');
    }
    normal
}

/// Beyond ASCII this lists the blocks of signs, because the combining marks that many scripts
/// spell with are not alphanumeric and must stay.
fn is_separator(character: char) -> bool {
    let is_sign = matches!(character,
        '\0'..='\u{2ff}'
        | '\u{2000}'..='\u{2bff}'
        | '\u{2e00}'..='\u{2e7f}'
        | '\u{3000}'..='\u{303f}'
        | '\u{fe30}'..='\u{fe6f}'
        | '\u{feff}'..='\u{ffff}');
    character.is_whitespace() || (is_sign && !character.is_alphanumeric())
}

/// Whether `name` fits a pattern in which `*` stands for any text.
pub fn matches_pattern(pattern: &str, name: &str) -> bool {
    let Some((prefix, rest)) = pattern.split_once('*') else { return pattern == name };
    let (middle, suffix) = rest.rsplit_once('*').unwrap_or(("", rest));
    let between = name.strip_prefix(prefix).and_then(|name| name.strip_suffix(suffix));
    between
        .and_then(|text| {
            middle.split('*').try_fold(text, |text, part| Some(text.split_once(part)?.1))
        })
        .is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_keep_letters_of_any_script() {
        for (outside, inside) in [
            (" Order ID ", "order_id"),
            ("price ($)", "price____"),
            ("Größe", "größe"),
            ("金额（元）", "金额_元_"),
            ("मूल्य", "मूल्य"),
            ("", "_"),
        ] {
            assert_eq!(normalize_name(outside), inside);
            assert_eq!(normalize_name(inside), inside);
        }
    }

    #[test]
    fn a_star_stands_for_any_text() {
        assert!(matches_pattern("*", "ods.orders"));
        assert!(matches_pattern("dws.*", "dws.sales"));
        assert!(matches_pattern("*.or*s", "ods.orders"));
        assert!(!matches_pattern("dws.*", "ods.dws"));
        assert!(!matches_pattern("a*a", "a"));
        assert!(!matches_pattern("order", "orders"));
    }
}
