//! Random queries. Every relation has the columns `k` and `v` (bigint) and `g` (text), so that any
//! operator can stand on any other.

use fastrand::Rng;

use crate::world::TABLES;

pub struct Generator(Rng);

impl Generator {
    pub fn new(seed: u64) -> Self {
        Self(Rng::with_seed(!seed))
    }

    pub fn query(&mut self) -> String {
        let depth = self.0.usize(1..=3);
        self.relation(depth)
    }

    fn one_of<'a>(&mut self, choices: &[&'a str]) -> &'a str {
        choices[self.0.usize(..choices.len())]
    }

    fn relation(&mut self, depth: usize) -> String {
        if depth == 0 {
            let (k, v) =
                (self.one_of(&["k", "k", "id"]), self.one_of(&["v", "v", "v", "id", "k + v"]));
            let table = self.one_of(&TABLES);
            return format!("select cast({k} as bigint) as k, g, {v} as v from {table}");
        }
        let x = format!("({}) as x", self.relation(depth - 1));
        match self.0.u8(..13) {
            0 => format!("select k, g, v from {x} where {}", self.predicate("x")),
            1 => {
                let k =
                    self.one_of(&["v", "k % 2", "coalesce(k, 0)", "case when v > 1 then k end"]);
                format!(
                    "select {k} as k, {} as g, k as v from {x}",
                    self.one_of(&["g", "lower(g)"])
                )
            }
            2..5 => self.join(&x, depth),
            5..7 => self.subquery(&x, depth),
            7..9 => self.aggregate(&x),
            9 => {
                let operator = self.one_of(&["union all", "union", "intersect", "except"]);
                format!("select * from {x} {operator} select * from {}", self.other(depth))
            }
            10 => self.window(&x),
            11 => {
                let rank = self.one_of(&["row_number()", "rank()", "dense_rank()"]);
                let (over, most) = (self.over(), self.0.u8(1..3));
                format!("select k, g, v from {x} qualify {rank} over ({over}) <= {most}")
            }
            _ => match self.one_of(&["distinct", "limit 3", "limit 2 offset 1"]) {
                "distinct" => format!("select distinct k, g, v from {x}"),
                limit => format!("select k, g, v from {x} order by {} {limit}", self.order()),
            },
        }
    }

    fn other(&mut self, depth: usize) -> String {
        let depth = self.0.usize(..depth);
        format!("({}) as y", self.relation(depth))
    }

    fn predicate(&mut self, alias: &str) -> String {
        let tests = ["#.v > 1", "#.k <> 2", "#.g = 'a'", "#.v is null", "#.k < #.v", "#.g <> ''"];
        let first = self.one_of(&tests);
        let test = if self.0.bool() {
            format!("({first} or {})", self.one_of(&tests))
        } else {
            first.into()
        };
        test.replace('#', alias)
    }

    fn condition(&mut self) -> String {
        let keys = self.one_of(&[
            "x.k = y.k",
            "x.k = y.k",
            "x.v = y.k",
            "x.g = y.g",
            "x.k = y.k and x.g = y.g",
            "x.k + 1 = y.v",
        ]);
        match self.0.u8(..6) {
            0 => format!("{keys} and x.v < y.v"),
            1 => format!("{keys} and {}", self.predicate("y")),
            _ => keys.to_owned(),
        }
    }

    fn join(&mut self, x: &str, depth: usize) -> String {
        let kind = self.one_of(&["inner", "inner", "left", "left", "right", "full"]);
        let on = match self.0.u8(..10) {
            0 => "x.v < y.k".to_owned(),
            1 => "(x.k is not distinct from y.k)".to_owned(),
            _ => self.condition(),
        };
        let k = self.one_of(&["x.k", "y.k", "coalesce(x.k, y.k)"]);
        let (g, v) = (self.one_of(&["x.g", "y.g"]), self.one_of(&["x.v", "y.v", "x.v - y.v"]));
        format!(
            "select {k} as k, {g} as g, {v} as v from {x} {kind} join {} on {on}",
            self.other(depth)
        )
    }

    fn subquery(&mut self, x: &str, depth: usize) -> String {
        // DataFusion cannot make a join of a correlated subquery over every operator.
        let (y, plain) = (self.other(depth), self.other(1));
        let not = self.one_of(&["", "not "]);
        let total = self.one_of(&["max(y.v)", "count(*)", "sum(y.k)"]);
        let test = match self.0.u8(..5) {
            0 => format!("{not}exists (select 1 from {plain} where {})", self.condition()),
            1 => {
                format!("x.v > 2 or {not}exists (select 1 from {plain} where {})", self.condition())
            }
            2 => format!("x.k {not}in (select y.v from {y})"),
            3 => format!("x.v <= (select {total} from {y})"),
            _ => format!("x.v >= (select {total} from {plain} where y.k = x.k)"),
        };
        format!("select k, g, v from {x} where {test}")
    }

    fn aggregate(&mut self, x: &str) -> String {
        let mut number = || {
            self.one_of(&[
                "count(*)",
                "count(x.v)",
                "sum(x.v)",
                "min(x.v)",
                "max(x.v)",
                "cast(avg(x.v) * 10 as bigint)",
                "count(distinct x.v)",
                "sum(distinct x.v)",
                "sum(x.v) filter (where x.k > 1)",
                "cast(median(x.v) as bigint)",
            ])
        };
        let (first, second) = (number(), number());
        let text =
            self.one_of(&["min(x.g)", "max(x.g)", "max(x.g)", "first_value(x.g order by x.v)"]);
        match self.0.u8(..6) {
            0 => format!("select {first} as k, {text} as g, {second} as v from {x}"),
            1 => format!("select {first} as k, g, {second} as v from {x} group by x.g"),
            2 => format!("select k, g, {first} as v from {x} group by x.k, x.g"),
            3 => {
                format!("select x.k % 2 as k, {text} as g, {first} as v from {x} group by x.k % 2")
            }
            4 => format!(
                "select k, {text} as g, {first} as v from {x} group by x.k having {second} > 1"
            ),
            _ => format!("select k, {text} as g, {first} as v from {x} group by x.k"),
        }
    }

    fn order(&mut self) -> &'static str {
        self.one_of(&["x.v", "x.v desc", "x.k nulls first", "x.g, x.v desc"])
    }

    fn over(&mut self) -> String {
        let partition =
            self.one_of(&["", "partition by x.k", "partition by x.g", "partition by x.k % 2"]);
        format!("{partition} order by {}", self.order())
    }

    fn window(&mut self, x: &str) -> String {
        let call = self.one_of(&[
            "row_number()",
            "rank()",
            "sum(x.v)",
            "max(x.v)",
            "lag(x.v)",
            "count(*)",
        ]);
        let frame = self.one_of(&["", "", "rows between 1 preceding and current row"]);
        format!("select k, g, cast({call} over ({} {frame}) as bigint) as v from {x}", self.over())
    }
}
