//! Cuts a logged statement into tokens. Any text can be cut, so new syntax is never an error.

const ANSI_QUOTES: u64 = 1 << 2;
const NO_BACKSLASH_ESCAPES: u64 = 1 << 20;

#[derive(Clone, Debug, PartialEq)]
pub enum Token {
    /// A keyword, a bare name or digits.
    Word(String),
    QuotedName(String),
    /// A string, whose backslash escapes are left as they are.
    Text(String),
    Symbol(char),
}

pub fn tokenize(mut rest: &str, sql_mode: u64) -> Vec<Token> {
    let in_word =
        |letter: char| letter.is_ascii_alphanumeric() || matches!(letter, '_' | '$' | '\u{80}'..);
    let (mut tokens, mut in_versioned_comment) = (Vec::new(), false);
    while let Some(first) = rest.chars().next() {
        let is_dashes = rest
            .strip_prefix("--")
            .is_some_and(|after| after.bytes().next().is_none_or(|next| next <= b' '));
        rest = if let Some(code) = rest.strip_prefix("/*!").or(rest.strip_prefix("/*M!")) {
            // The server blanks the `!` of such a comment if it did not run it.
            in_versioned_comment = true;
            code.trim_start_matches(|digit: char| digit.is_ascii_digit())
        } else if let Some(comment) = rest.strip_prefix("/*") {
            comment.split_once("*/").map_or("", |(_, after)| after)
        } else if in_versioned_comment && rest.starts_with("*/") {
            in_versioned_comment = false;
            &rest[2..]
        } else if first == '#' || is_dashes {
            rest.split_once('\n').map_or("", |(_, after)| after)
        } else if matches!(first, '`' | '"' | '\'') {
            let is_name = first == '`' || (first == '"' && sql_mode & ANSI_QUOTES != 0);
            let (text, after) =
                quoted(&rest[1..], first, !is_name && sql_mode & NO_BACKSLASH_ESCAPES == 0);
            tokens.push(if is_name { Token::QuotedName(text) } else { Token::Text(text) });
            after
        } else if in_word(first) {
            let (word, after) =
                rest.split_at(rest.find(|letter| !in_word(letter)).unwrap_or(rest.len()));
            tokens.push(Token::Word(word.to_owned()));
            after
        } else {
            tokens.extend((!first.is_whitespace()).then_some(Token::Symbol(first)));
            &rest[1..]
        };
    }
    if tokens.last() == Some(&Token::Symbol(';')) {
        tokens.pop();
    }
    tokens
}

fn quoted(rest: &str, quote: char, escapes: bool) -> (String, &str) {
    let (mut letters, mut text) = (rest.chars(), String::new());
    while let Some(letter) = letters.next() {
        if letter == quote {
            if !letters.as_str().starts_with(quote) {
                break;
            }
            letters.next();
        }
        text.push(letter);
        if escapes && letter == '\\' {
            text.extend(letters.next());
        }
    }
    (text, letters.as_str())
}

impl Token {
    /// Whether it is one of these keywords, which are separated by spaces.
    pub fn is_any(&self, keywords: &str) -> bool {
        matches!(self, Self::Word(word) if keywords.split(' ').any(|keyword| word.eq_ignore_ascii_case(keyword)))
    }
}

/// The tokens that are still to be read.
#[derive(Clone, Copy)]
pub struct Tokens<'a>(pub &'a [Token]);

impl<'a> Tokens<'a> {
    pub fn pop(&mut self) -> Option<&'a Token> {
        self.0.split_off_first()
    }

    /// Takes these keywords if they all come next.
    pub fn eat(&mut self, phrase: &str) -> bool {
        let mut ahead = *self;
        let found = phrase.split(' ').all(|keyword| ahead.eat_any(keyword));
        if found {
            *self = ahead;
        }
        found
    }

    /// Takes the next token if it is one of these keywords.
    pub fn eat_any(&mut self, keywords: &str) -> bool {
        self.0.first().is_some_and(|token| token.is_any(keywords)) && self.pop().is_some()
    }

    pub fn eat_symbol(&mut self, symbol: char) -> bool {
        self.0.first() == Some(&Token::Symbol(symbol)) && self.pop().is_some()
    }

    pub fn name(&mut self) -> Option<&'a str> {
        match self.pop()? {
            Token::Word(name) | Token::QuotedName(name) => Some(name),
            _ => None,
        }
    }

    /// What comes before the first of these keywords outside brackets, and what comes after it.
    pub fn around(self, keywords: &str) -> (Self, Self) {
        self.split(|token| token.is_any(keywords))
    }

    /// The parts between the commas that are outside brackets.
    pub fn list(mut self) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || {
            let (item, rest) = self.split(|token| *token == Token::Symbol(','));
            (!std::mem::replace(&mut self, rest).0.is_empty()).then_some(item)
        })
    }

    fn split(self, is_separator: impl Fn(&Token) -> bool) -> (Self, Self) {
        let mut depth = 0;
        let at = self.0.iter().position(|token| {
            depth +=
                i32::from(*token == Token::Symbol('(')) - i32::from(*token == Token::Symbol(')'));
            depth == 0 && is_separator(token)
        });
        at.map_or((self, Self(&[])), |at| (Self(&self.0[..at]), Self(&self.0[at + 1..])))
    }
}
