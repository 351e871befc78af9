//! Statistics of a few timings.

use num_bigint::BigInt;
use num_rational::BigRational;
use num_traits::ToPrimitive;
use statrs::statistics::{Data, Median, Statistics};

/// The middle value; NaN if there is none.
pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    Data::new(values.into_iter().collect::<Vec<_>>()).median()
}

/// The least and the greatest value; NaN if there is none.
pub fn range(values: &[f64]) -> (f64, f64) {
    (Statistics::min(values), Statistics::max(values))
}

/// The deviation with n − 1 over the mean, as hyperfine gives it. One value has none.
pub fn sample_cv(values: &[f64]) -> Option<f64> {
    (values.len() > 1).then(|| values.std_dev() / values.mean())
}

/// The deviation with n over the mean. One value has none.
///
/// Both are formed exactly and rounded once, as Python's `statistics` does it, so that a result at
/// the edge of a budget, and every digit of `performance.json`, agree with upstream.
pub fn population_cv(values: &[f64]) -> Option<f64> {
    let exact: Vec<_> = values.iter().map(|&value| BigRational::from_float(value)).collect::<Option<_>>()?;
    if exact.len() < 2 {
        return None;
    }
    // Every denominator is a power of two, so the largest serves them all.
    let scale = exact.iter().map(BigRational::denom).max()?;
    let scaled: Vec<BigInt> = exact.iter().map(|value| value.numer() * (scale / value.denom())).collect();
    let (sum, divisor) = (scaled.iter().sum::<BigInt>(), scale * values.len());
    let spread = scaled.iter().map(|value| value * value).sum::<BigInt>() * values.len() - &sum * &sum;
    const GUARD_BITS: u32 = 128;
    let deviation = BigRational::new_raw((spread << (2 * GUARD_BITS)).sqrt(), &divisor << GUARD_BITS);
    Some(deviation.to_f64()? / BigRational::new_raw(sum, divisor).to_f64()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_published_spread_in_both_conventions() {
        let times = [65.880184, 65.898529, 65.965556];
        assert_eq!(format!("{:.6}", 100.0 * population_cv(&times).unwrap()), "0.055668");
        assert_eq!(format!("{:.6}", 100.0 * sample_cv(&times).unwrap()), "0.068179");
        assert_eq!(population_cv(&[0.1; 3]), Some(0.0));
        assert_eq!((population_cv(&[1.0]), sample_cv(&[1.0])), (None, None));
        assert_eq!(population_cv(&[1.0, f64::NAN]), None);
    }
}
