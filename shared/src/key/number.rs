//! Integers in any decimal notation.

/// Parses forms such as `100.0`, `1e2` and `+0100` from their digits, since `f64` rounds above 2^53.
/// Returns `None` if `text` is not a number, has a nonzero fraction or overflows `i128`.
pub fn parse_exact_integer(text: &str) -> Option<i128> {
    let text = text.trim_ascii();
    let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
    let exponent: i64 = exponent.parse().ok()?;
    let sign = if mantissa.starts_with('-') { -1 } else { 1 };
    let unsigned = mantissa.trim_prefix(['-', '+']);
    let (integer_part, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
    let digits = [integer_part, fraction].concat();
    if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    let significand = digits.trim_end_matches('0');
    if significand.is_empty() {
        return Some(0);
    }
    // `significand` ends in a nonzero digit, so a negative scale leaves a fraction.
    let scale = exponent.checked_add(integer_part.len() as i64 - significand.len() as i64)?;
    let multiplier = 10_i128.checked_pow(u32::try_from(scale).ok()?)?;
    significand.parse::<i128>().ok()?.checked_mul(sign * multiplier)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_exact_integer_is_parsed_from_any_notation() {
        for text in ["100", "100.0", "100.", "1e2", "1.00E+2", "10000e-2", ".1e3", "+0100", " 100 "] {
            assert_eq!(parse_exact_integer(text), Some(100), "{text:?}");
        }
        for (text, expected) in [
            ("-0.0", 0),
            ("0e999", 0),
            ("-1.5e1", -15),
            ("9007199254740993.0", 9_007_199_254_740_993),
            ("1.8446744073709551615e19", u64::MAX.into()),
        ] {
            assert_eq!(parse_exact_integer(text), Some(expected), "{text:?}");
        }
    }

    #[test]
    fn fraction_overflow_or_malformed_text_is_rejected() {
        let fractions =
            ["1.5", "1e-1", "100.00000000000000000000000000000000000000001", "1e-9223372036854775808"];
        let overflows = ["1e39", "9e38", "1e4294967296", "10e9223372036854775807"];
        let malformed = ["", ".", "-", "e2", "1e", "--1", "1.0.0", "1 0", "0x10", "7abc", "NaN", "٧"];
        for text in [&fractions[..], &overflows, &malformed].concat() {
            assert_eq!(parse_exact_integer(text), None, "{text:?}");
        }
    }
}
