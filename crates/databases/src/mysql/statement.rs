//! What a logged statement does to tables. Whatever is not understood counts as changing the rows
//! of each table that it names, and of no other.

use super::alter::{Clause, parse_clause};
use super::tokens::{Token, Tokens};

const AS_A_STATEMENT: &str = "a change was logged as a statement and not as rows";

pub enum Statement {
    Begin,
    Commit,
    Savepoint(String),
    /// Rollbacks are logged only if something in the transaction could not be undone.
    RollbackTo(String),
    Rollback,
    XaStart,
    XaEnd {
        xid: String,
        commit: bool,
    },
    Effects(Vec<(Target, Effect)>),
}

/// `None` stands for any.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Target {
    pub schema: Option<String>,
    pub name: Option<String>,
}

#[derive(Debug)]
pub enum Effect {
    Truncate,
    Alter(Vec<Clause>),
    /// Rows may have changed without row events, for this reason.
    Unlogged(&'static str),
}

/// `database` is the one that bare names refer to.
pub fn parse(tokens: &[Token], database: &str) -> Statement {
    let mut rest = Tokens(tokens);
    if rest.eat("set statement") {
        rest = rest.around("for").1;
    }
    if rest.eat("begin") {
        Statement::Begin
    } else if rest.eat("commit") {
        Statement::Commit
    } else if rest.eat("savepoint") {
        Statement::Savepoint(rest.name().unwrap_or_default().to_lowercase())
    } else if rest.eat("rollback to") {
        Statement::RollbackTo(rest.name().unwrap_or_default().to_lowercase())
    } else if rest.eat("rollback") {
        Statement::Rollback
    } else if rest.eat("xa start") {
        Statement::XaStart
    } else if rest.eat("xa commit") {
        Statement::XaEnd { xid: xid(rest), commit: true }
    } else if rest.eat("xa rollback") {
        Statement::XaEnd { xid: xid(rest), commit: false }
    } else {
        let names = Names { database };
        let unknown = || names.mentioned(rest, "a statement that is not understood names it");
        Statement::Effects(names.effects(rest).unwrap_or_else(unknown))
    }
}

/// Servers log an id as `X'61',X'',1`. This gives `61,,1`.
fn xid(tokens: Tokens) -> String {
    let parts = tokens.list().map(|part| match part.0 {
        [_, Token::Text(text)] | [Token::Word(text)] => text.to_lowercase(),
        _ => String::new(),
    });
    parts.collect::<Vec<_>>().join(",")
}

struct Names<'a> {
    database: &'a str,
}

impl Names<'_> {
    fn effects(&self, mut rest: Tokens) -> Option<Vec<(Target, Effect)>> {
        if rest.eat("truncate") {
            rest.eat("table");
            return Some(vec![(self.table(&mut rest)?, Effect::Truncate)]);
        }
        if rest.eat("alter") {
            rest.eat("online");
            let ignores_errors = rest.eat("ignore");
            return if rest.eat("table") {
                self.alter(rest, ignores_errors)
            } else {
                Some(Vec::new())
            };
        }
        if rest.eat("rename table") || rest.eat("rename tables") {
            rest.eat("if exists");
            let sides = rest.list().flat_map(|pair| <[_; 2]>::from(pair.around("to")));
            return self.each(sides, "a table was renamed from or to its name");
        }
        if rest.eat("drop") || rest.eat("create or replace") {
            let (tables, schema) = (rest.eat_any("table tables"), rest.eat_any("database schema"));
            rest.eat("if exists");
            return if tables {
                self.each(rest.list(), "it was dropped")
            } else if schema {
                let target = Target { schema: Some(rest.name()?.to_owned()), name: None };
                Some(vec![(target, Effect::Unlogged("its database was dropped"))])
            } else {
                Some(Vec::new())
            };
        }
        if rest.eat_any("insert replace") {
            while rest.eat_any("low_priority high_priority delayed ignore into") {}
            return self.each([rest], AS_A_STATEMENT);
        }
        if rest.eat("update") {
            return Some(self.mentioned(rest.around("set").0, AS_A_STATEMENT));
        }
        if rest.eat_any("delete load with") {
            return Some(self.mentioned(rest.around("where").0, AS_A_STATEMENT));
        }
        // A call of a stored function, which may write anywhere.
        if rest.eat_any("select do call") {
            return Some(vec![(Target::default(), Effect::Unlogged(AS_A_STATEMENT))]);
        }
        let harmless = "create rename release xa grant revoke set flush analyze optimize";
        rest.eat_any(harmless).then(Vec::new)
    }

    fn alter(&self, mut rest: Tokens, ignores_errors: bool) -> Option<Vec<(Target, Effect)>> {
        rest.eat("if exists");
        let table = self.table(&mut rest)?;
        let clauses: Option<Vec<_>> = rest.list().map(parse_clause).collect();
        if let Some(clauses) = clauses.filter(|_| !ignores_errors) {
            return Some(vec![(table, Effect::Alter(clauses))]);
        }
        let reason = "an ALTER TABLE may have changed its rows";
        let mut effects = vec![(table, Effect::Unlogged(reason))];
        // A new name, or the table that a partition is exchanged with.
        for mut clause in rest.list() {
            if clause.eat("rename") && !clause.eat_any("column index key") {
                clause.eat_any("to as");
            } else {
                clause = clause.around("table").1;
            }
            effects.extend(self.each([clause], reason).into_iter().flatten());
        }
        Some(effects)
    }

    fn table(&self, rest: &mut Tokens) -> Option<Target> {
        let (mut schema, mut name) = (self.database, rest.name()?);
        if rest.eat_symbol('.') {
            (schema, name) = (name, rest.name()?);
        }
        Some(Target { schema: Some(schema.to_owned()), name: Some(name.to_owned()) })
    }

    /// The tables that these parts start with.
    fn each<'a>(
        &self,
        parts: impl IntoIterator<Item = Tokens<'a>>,
        reason: &'static str,
    ) -> Option<Vec<(Target, Effect)>> {
        parts
            .into_iter()
            .map(|mut part| Some((self.table(&mut part)?, Effect::Unlogged(reason))))
            .collect()
    }

    fn mentioned(&self, mut rest: Tokens, reason: &'static str) -> Vec<(Target, Effect)> {
        let mut effects = Vec::new();
        while !rest.0.is_empty() {
            effects.extend(self.table(&mut rest).map(|table| (table, Effect::Unlogged(reason))));
        }
        effects
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mysql::tokens::tokenize;

    fn summary(text: &str) -> String {
        let Statement::Effects(effects) = parse(&tokenize(text, 0), "d") else {
            return "control".into();
        };
        let lines = effects.into_iter().map(|(target, effect)| {
            let effect = match effect {
                Effect::Truncate => "truncate",
                Effect::Alter(_) => "alter",
                Effect::Unlogged(_) => "copy",
            };
            let [schema, name] =
                [target.schema, target.name].map(|part| part.unwrap_or("*".into()));
            format!("{effect} {schema}.{name}")
        });
        lines.collect::<Vec<_>>().join(", ")
    }

    #[test]
    fn finds_the_tables_that_a_statement_changes() {
        for (text, expected) in [
            ("/* app */ TRUNCATE `a``b`", "truncate d.a`b"),
            ("-- note\ntruncate table x . t;", "truncate x.t"),
            ("SET STATEMENT lock_wait_timeout=1 FOR TRUNCATE t", "truncate d.t"),
            (
                "rename /* gh-ost */ table t to _t_del, _t_gho to t",
                "copy d.t, copy d._t_del, copy d._t_gho, copy d.t",
            ),
            ("DROP TABLE IF EXISTS `t`,x.u /* generated by server */", "copy d.t, copy x.u"),
            ("DROP /*!40005 TEMPORARY */ TABLE IF EXISTS t", ""),
            ("drop database x", "copy x.*"),
            ("create or replace table t (a int, b int)", "copy d.t"),
            ("create table if not exists t (a int)", ""),
            ("create trigger g after insert on t for each row delete from u", ""),
            ("grant select on d.t to someone", ""),
            ("alter table t add index (a, b), algorithm = inplace", "alter d.t"),
            ("/*!40000 ALTER TABLE t DISABLE KEYS */", "alter d.t"),
            ("alter table t drop partition p0, p1", "copy d.t"),
            ("alter table u rename to t", "copy d.u, copy d.t"),
            ("alter table u exchange partition p with table t", "copy d.u, copy d.t"),
            ("alter ignore table t add unique (a)", "copy d.t"),
            ("replace into sums select count(*), 'it\\'s' from t", "copy d.sums"),
            ("update t set a = (select 1 from u)", "copy d.t"),
            ("select d.f()", "copy *.*"),
            ("frobnicate 'u' t", "copy d.frobnicate, copy d.t"),
        ] {
            assert_eq!(summary(text), expected, "{text}");
        }
    }
}
