//! Wide integers and decimals, by example and against fractions of big integers.

use std::cmp::Ordering;

use fastrand::Rng;
use millrace_wal::Value::{Integer, Text};
use num_bigint::BigInt;

use super::evaluate;
use super::properties::pick;
use crate::filter::EvalError;

#[test]
fn wide_numbers_work_in_every_operator() {
    for (n, source) in [
        ("9000000000", "n > 1000 AND n = 9000000000 AND n != 9000000001 AND n < 9e9 + 1"),
        ("1500.25", "n > 1000 AND n < 1500.26 AND n = 1500.250 AND 1500.250 = n AND n > '1500.2'"),
        ("1.5E+3", "n = 1500 AND 1500 = n AND n IN (1, 1500) AND n NOT IN (15, 1500.1, '1500')"),
        ("9007199254740993", "n > 9007199254740992 AND n NOT IN (9007199254740992)"),
        ("9007199254740993", "n IN (1.5, 9007199254740993, -9e20) AND n % 2 = 1"),
        ("-1500.25", "-n = 1500.25 AND ABS(n) = 1500.25 AND INT(n) = -1500 AND n < -.5"),
        ("-2147483648", "ABS(n) = 2147483648"),
        ("0.1", "n + 0.2 = 0.3 AND n * 3 = 0.3 AND 1 - n = 0.9 AND 1 % 0.3 = n AND BOOL(n + 0)"),
        ("7", "n / 2 = 3 AND n / 2.0 = 3.5 AND n * 1.0 / 2 = 3.5 AND INT(7.9) / 2 = 3"),
        ("9000000001", "n / 2 = 4500000000 AND INT(n) = n AND STRING(n + 0) = n"),
        ("0E-8", "n = 0 AND -n = 0 AND n = -0.0 AND NOT BOOL(n * 1) AND n IN (0)"),
        ("1", "n / 3.0 > 0.333333333333333333333333333333333333333 AND n / 3.0 * 3 < 1"),
        ("2.0", "LEFT('abc', n) = 'ab' AND STRING(n * -0.01) = '-0.02' AND STRING(n + 1) = '3.0'"),
        ("1e2147483647", "n > 9e2147483646 AND -n < 0 AND 1e-2147483648 > 0"),
    ] {
        assert_eq!(evaluate(source, &[("n", Text(n))]), Ok(true), "{source}");
    }
    let small = [("n", Integer(2_000_000_000))];
    assert_eq!(evaluate("n * n = 4e18 AND n = '2.0e9' AND n IN (2e9)", &small), Ok(true));
}

#[test]
fn text_that_is_not_a_number_fails_its_cast() {
    for text in
        ["", "-", ".", "e5", "1e", "1e+", "1.2.3", "1,000", " 1", "--1", "0x1", "NaN", "1e1.5", "١"]
    {
        assert_eq!(evaluate("n != 1", &[("n", Text(text))]), Err(EvalError::Cast), "{text}");
    }
}

#[test]
fn only_arithmetic_limits_the_digits() {
    let long = "9".repeat(60_000);
    for (n, expected) in [
        ("1e199", Ok(true)),
        ("1e-200", Ok(true)),
        ("1e200", Err(EvalError::Math)),
        ("1e-201", Err(EvalError::Math)),
        ("1e2147483647", Err(EvalError::Math)),
        (&long, Err(EvalError::Math)),
    ] {
        assert_eq!(evaluate("n > 0", &[("n", Text(n))]), Ok(true));
        assert_eq!(evaluate("n + 1 > 1", &[("n", Text(n))]), expected, "{n:.20}");
    }
}

/// A number's text, and its value as a fraction whose denominator is positive.
struct Sample {
    text: String,
    numerator: BigInt,
    denominator: BigInt,
    is_integer: bool,
}

fn ten(exponent: usize) -> BigInt {
    BigInt::from(10).pow(exponent as u32)
}

fn sample(rng: &mut Rng) -> Sample {
    // Few digits and short runs make many numbers equal under different spellings.
    let digits = |rng: &mut Rng| match rng.u8(..8) {
        0 => pick(rng, &["2147483647", "2147483648", "9223372036854775808"]).to_owned(),
        1 => (0..rng.u8(1..45)).map(|_| rng.digit(10)).collect(),
        _ => (0..rng.u8(1..3)).map(|_| pick(rng, &['0', '0', '1', '5'])).collect(),
    };
    let (sign, whole) = (pick(rng, &["", "", "+", "-"]), digits(rng));
    let fraction = if rng.bool() { digits(rng) } else { String::new() };
    let exponent = (rng.u8(..3) == 0).then(|| pick(rng, &[-30, -2, -1, 0, 1, 2, 30_isize]));
    let mut text = [sign, &whole, if fraction.is_empty() { "" } else { "." }, &fraction].concat();
    text.extend(exponent.map(|it| if rng.bool() { format!("E{it:+}") } else { format!("e{it}") }));
    let units: BigInt = format!("{sign}{whole}{fraction}").parse().unwrap();
    let power = exponent.unwrap_or(0);
    Sample {
        text,
        numerator: units * ten(power.max(0).unsigned_abs()),
        denominator: ten(fraction.len() + power.min(0).unsigned_abs()),
        is_integer: fraction.is_empty() && exponent.is_none(),
    }
}

impl Sample {
    fn compare(&self, other: &Self) -> Ordering {
        (&self.numerator * &other.denominator).cmp(&(&other.numerator * &self.denominator))
    }
}

/// The literal of a fraction that ends within 200 places.
fn literal(numerator: &BigInt, denominator: &BigInt) -> String {
    format!("{}e-200", numerator * ten(200) / denominator)
}

#[test]
fn numbers_agree_with_exact_fractions() {
    let mut equal = 0;
    for seed in 0..3000 {
        let rng = &mut Rng::with_seed(seed);
        let (a, b, c) = (sample(rng), sample(rng), sample(rng));
        let as_integer = a.text.parse().ok().filter(|_| rng.bool());
        let event = [("a", as_integer.map_or(Text(&a.text), Integer)), ("b", Text(&b.text))];
        let check = |source: String, expected| {
            assert_eq!(evaluate(&source, &event), expected, "seed {seed}: {source} of {event:?}");
        };
        let (order, text) = (a.compare(&b), &b.text);
        equal += usize::from(order.is_eq() && a.text != b.text);
        check(format!("a < {text}"), Ok(order.is_lt()));
        check("a >= b".to_owned(), Ok(order.is_ge()));
        check(format!("a = {text}"), Ok(order.is_eq()));
        check(format!("{text} != a"), Ok(order.is_ne()));
        check(format!("a IN ({}, {text})", c.text), Ok(order.is_eq() || a.compare(&c).is_eq()));

        let (left, right, denominator) = (
            &a.numerator * &b.denominator,
            &b.numerator * &a.denominator,
            &a.denominator * &b.denominator,
        );
        for (term, numerator, denominator) in [
            ("a + b", &left + &right, &denominator),
            ("a - b", &left - &right, &denominator),
            ("a * b", &a.numerator * &b.numerator, &denominator),
            ("-a", -&a.numerator, &a.denominator),
            ("ABS(b)", b.numerator.magnitude().clone().into(), &b.denominator),
            ("INT(a)", &a.numerator / &a.denominator, &ten(0)),
        ] {
            check(format!("{term} = {}", literal(&numerator, denominator)), Ok(true));
        }
        if right == BigInt::ZERO {
            check("a / b = 0".to_owned(), Err(EvalError::Math));
            check("a % b = 0".to_owned(), Err(EvalError::Math));
            continue;
        }
        check(format!("a % b = {}", literal(&(&left % &right), &denominator)), Ok(true));
        if a.is_integer && b.is_integer {
            check(format!("a / b = {}", &left / &right), Ok(true));
        } else {
            let size: BigInt = (&left * ten(400) / &right).magnitude().clone().into();
            let least = &size - &size / ten(39);
            check(format!("ABS(a / b) <= {size}e-400 AND ABS(a / b) >= {least}e-400"), Ok(true));
            check("a / b < 0".to_owned(), Ok(&left * &right < BigInt::ZERO));
        }
    }
    assert!(equal > 50, "only {equal} pairs were equal");
}
