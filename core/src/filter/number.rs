//! Numbers of any width. They are compared digit by digit in their source text, so a comparison is
//! exact and does not allocate.

use std::cmp::Ordering;

/// A number, ordered by its value alone: `1500`, `1500.00` and `1.5E+3` are equal.
#[derive(Clone, Copy)]
pub(super) enum Number<'a> {
    Small(i32),
    Wide(Decimal<'a>),
}

/// A view of a number's text. Its value is `0.digits` times ten to the power of `magnitude`.
#[derive(Clone, Copy)]
pub(super) struct Decimal<'a> {
    /// This is never true for zero.
    pub(super) is_negative: bool,
    /// The text without its sign.
    pub(super) unsigned: &'a str,
    /// From the first digit that is not 0 to the last, with the point if it lies between them.
    significant: &'a str,
    pub(super) magnitude: i64,
}

impl<'a> Number<'a> {
    /// Parses the syntax of Java's `BigDecimal`: a sign, digits with a point, and an exponent.
    pub(super) fn parse(text: &'a str) -> Option<Self> {
        text.parse().ok().map(Self::Small).or_else(|| Decimal::parse(text).map(Self::Wide))
    }

    pub(super) fn as_decimal<'b>(self, digits: &'b mut itoa::Buffer) -> Decimal<'b>
    where
        'a: 'b,
    {
        match self {
            Self::Small(small) => Decimal::new(small < 0, digits.format(small.unsigned_abs())),
            Self::Wide(decimal) => decimal,
        }
    }

    /// The 32-bit integer of the same value, if there is one.
    pub(super) fn to_i32(self) -> Option<i32> {
        let decimal = match self {
            Self::Small(small) => return Some(small),
            Self::Wide(decimal) => decimal,
        };
        if decimal.magnitude > 10 || decimal.exponent() < 0 {
            return None;
        }
        let digits = decimal.digits().fold(0, |sum, digit| sum * 10 + i64::from(digit));
        let whole = digits * 10_i64.pow(decimal.exponent() as u32);
        (if decimal.is_negative { -whole } else { whole }).try_into().ok()
    }

    #[inline]
    pub(super) fn compare(self, other: Number<'_>) -> Ordering {
        match (self, other) {
            (Self::Small(left), Number::Small(right)) => left.cmp(&right),
            _ => {
                let (mut left, mut right) = (itoa::Buffer::new(), itoa::Buffer::new());
                self.as_decimal(&mut left).compare(other.as_decimal(&mut right))
            }
        }
    }
}

impl<'a> Decimal<'a> {
    fn parse(text: &'a str) -> Option<Self> {
        let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
        let end = unsigned.bytes().position(|byte| !byte.is_ascii_digit() && byte != b'.');
        let (mantissa, rest) = unsigned.split_at(end.unwrap_or(unsigned.len()));
        let exponent: i32 = match rest {
            "" => 0,
            _ => rest.strip_prefix(['e', 'E'])?.parse().ok()?,
        };
        let points = mantissa.bytes().filter(|byte| *byte == b'.').count();
        if points > 1 || points == mantissa.len() {
            return None;
        }
        let mut decimal = Self { unsigned, ..Self::new(text.starts_with('-'), mantissa) };
        if !decimal.significant.is_empty() {
            decimal.magnitude += i64::from(exponent);
        }
        Some(decimal)
    }

    /// `mantissa` is digits, with at most one point.
    fn new(is_negative: bool, mantissa: &'a str) -> Self {
        let is_significant = |byte: u8| byte > b'0';
        let bytes = mantissa.bytes();
        let (Some(first), Some(last)) =
            (bytes.clone().position(is_significant), bytes.clone().rposition(is_significant))
        else {
            return Self { is_negative: false, unsigned: mantissa, significant: "", magnitude: 0 };
        };
        let point = bytes.clone().position(|byte| byte == b'.').unwrap_or(mantissa.len());
        let magnitude = point as i64 - first as i64 + i64::from(first > point);
        Self { is_negative, unsigned: mantissa, significant: &mantissa[first..=last], magnitude }
    }

    /// Whether it is written without a point or an exponent.
    pub(super) fn is_integer(self) -> bool {
        self.unsigned.bytes().all(|byte| byte.is_ascii_digit())
    }

    /// The significant digits, each from 0 to 9. Zero has none.
    pub(super) fn digits(self) -> impl Iterator<Item = u8> {
        self.significant.bytes().filter_map(|byte| byte.checked_sub(b'0'))
    }

    /// The power of ten of the last significant digit.
    pub(super) fn exponent(self) -> i64 {
        self.magnitude - self.digits().count() as i64
    }

    fn compare(self, other: Decimal<'_>) -> Ordering {
        let sign = |it: Decimal<'_>| (!it.is_negative, !it.significant.is_empty());
        sign(self).cmp(&sign(other)).then_with(|| {
            let sizes = self.magnitude.cmp(&other.magnitude);
            let sizes = sizes.then_with(|| self.digits().cmp(other.digits()));
            if self.is_negative { sizes.reverse() } else { sizes }
        })
    }
}
