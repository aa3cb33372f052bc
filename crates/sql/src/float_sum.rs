//! A sum of floats without rounding error, so that its value depends only on which numbers are in
//! it: not on their order, nor on numbers that were added and taken out again.

/// Numbers from here up are summed apart and scaled down, so that no partial sum overflows.
const HUGE: f64 = 1e280;
const HUGE_SCALE: f64 = (1u128 << 100) as f64;

#[derive(Clone, Debug, Default)]
pub(crate) struct FloatSum {
    high: f64,
    /// The rounding errors of `high`. The two hold most sums exactly.
    low: f64,
    rare: Option<Box<Rare>>,
}

#[derive(Clone, Debug, Default)]
struct Rare {
    /// How many NaNs, positive and negative infinities are in the sum.
    not_finite: [f64; 3],
    small: Expansion,
    huge: Expansion,
}

/// The rounded sum of two floats, and what rounding took from it.
#[inline]
fn two_sum(a: f64, b: f64) -> (f64, f64) {
    let sum = a + b;
    let from_b = sum - a;
    (sum, (a - (sum - from_b)) + (b - from_b))
}

/// Floats of rising size whose bits do not overlap (Shewchuk's expansion).
#[derive(Clone, Debug, Default)]
struct Expansion(Vec<f64>);

impl Expansion {
    fn add(&mut self, mut carry: f64) {
        self.0.retain_mut(|part| {
            (carry, *part) = two_sum(carry, *part);
            *part != 0.0
        });
        if carry != 0.0 {
            self.0.push(carry);
        }
    }

    fn rounded(&self) -> f64 {
        let mut parts = self.0.iter().rev().copied();
        let (mut sum, mut error) = (0.0, 0.0);
        while error == 0.0 {
            let Some(part) = parts.next() else { return sum };
            (sum, error) = two_sum(sum, part);
        }
        // An error of half a unit was rounded to even, but smaller parts may tip it over.
        let tipped = parts.next().is_some_and(|next| (next < 0.0) == (error < 0.0));
        let neighbour = sum + 2.0 * error;
        if tipped && neighbour - sum == 2.0 * error { neighbour } else { sum }
    }
}

impl FloatSum {
    /// Adds a number (`sign` 1) or takes it out (`sign` -1).
    #[inline]
    pub(crate) fn add(&mut self, value: f64, sign: f64) {
        if value.abs() < HUGE {
            self.add_part(value * sign);
        } else if value.is_finite() {
            self.rare().huge.add(value * sign / HUGE_SCALE);
        } else {
            let kind = if value.is_nan() { 0 } else { 1 + usize::from(value < 0.0) };
            self.rare().not_finite[kind] += sign;
        }
    }

    #[inline]
    fn add_part(&mut self, part: f64) {
        let (high, error) = two_sum(self.high, part);
        let (low, lost) = two_sum(self.low, error);
        (self.high, self.low) = (high, low);
        if lost != 0.0 {
            self.rare().small.add(lost);
        }
    }

    #[cold]
    fn rare(&mut self) -> &mut Rare {
        self.rare.get_or_insert_default()
    }

    pub(crate) fn value(&self) -> f64 {
        let Some(rare) = &self.rare else { return self.high + self.low };
        let mut small = rare.small.clone();
        small.add(self.low);
        small.add(self.high);
        let specials =
            [f64::NAN, f64::INFINITY, f64::NEG_INFINITY].into_iter().zip(rare.not_finite);
        match specials.filter(|(_, count)| *count > 0.0).map(|(x, _)| x).reduce(|_, _| f64::NAN) {
            Some(special) => special,
            None => rare.huge.rounded() * HUGE_SCALE + small.rounded(),
        }
    }

    pub(crate) fn encode(&self, bytes: &mut Vec<u8>) {
        let mut put = |numbers: &[f64]| bytes.extend(numbers.iter().flat_map(|x| x.to_le_bytes()));
        put(&[self.high, self.low]);
        if let Some(rare) = &self.rare {
            put(&rare.not_finite);
            put(&[rare.small.0.len() as f64]);
            put(&rare.small.0);
            put(&rare.huge.0);
        }
    }

    /// Adds a sum that [`Self::encode`] wrote.
    pub(crate) fn add_encoded(&mut self, bytes: &[u8]) {
        let mut numbers = bytes.as_chunks().0.iter().map(|word| f64::from_le_bytes(*word));
        numbers.by_ref().take(2).for_each(|part| self.add_part(part));
        for (kind, count) in numbers.by_ref().take(3).enumerate().filter(|(_, n)| *n != 0.0) {
            self.rare().not_finite[kind] += count;
        }
        let small = numbers.next().unwrap_or(0.0) as usize;
        numbers.by_ref().take(small).for_each(|part| self.add_part(part));
        numbers.for_each(|part| self.rare().huge.add(part));
    }
}
