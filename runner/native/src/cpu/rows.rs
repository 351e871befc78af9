//! Kernels that treat each row on its own. They are plain loops, compiled for each instruction set.

use std::f32::consts::LOG2_E;

use super::Cpu;
use super::matrix::HostMatrix;
use crate::device::{HeadNorm, Norm, Pick, Update};

/// 2^x to within 2e-7, with no branch or call, so that loops over it vectorise.
#[inline(always)]
pub fn exp2(x: f32) -> f32 {
    exp2_in_range::<false>(x.clamp(-126.0, 126.0))
}

/// The same for x from -126 to 126. `FUSED` is quicker only where the instruction set has multiply-adds.
#[inline(always)]
pub fn exp2_in_range<const FUSED: bool>(x: f32) -> f32 {
    // Adding 1.5·2^23 leaves the nearest integer in the low bits, here with the exponent's bias.
    const ROUND: f32 = 12_582_912.0 + 127.0;
    let shifted = x + ROUND;
    let f = x - (shifted - ROUND);
    let terms = [1.327_647_2e-3, 9.675_541e-3, 5.550_713e-2, 0.240_221_2, 0.693_146_97, 1.000_000_1];
    let step = |sum: f32, &term: &f32| if FUSED { sum.mul_add(f, term) } else { sum * f + term };
    terms[1..].iter().fold(terms[0], step) * f32::from_bits(shifted.to_bits() << 23)
}

#[inline(always)]
pub fn silu(x: f32) -> f32 {
    x / (1.0 + exp2(-LOG2_E * x))
}

/// The sum of products, in an order that suits vectors and is the same on every processor.
#[inline(always)]
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    let ((a, a_tail), (b, b_tail)) = (a.as_chunks::<16>(), b.as_chunks::<16>());
    let mut sums = [0.0; 16];
    for (a, b) in a.iter().zip(b) {
        sums = std::array::from_fn(|lane| sums[lane] + a[lane] * b[lane]);
    }
    let eight: [f32; 8] = std::array::from_fn(|lane| sums[lane] + sums[lane + 8]);
    let four: [f32; 4] = std::array::from_fn(|lane| eight[lane] + eight[lane + 4]);
    a_tail.iter().zip(b_tail).fold((four[0] + four[2]) + (four[1] + four[3]), |sum, (a, b)| sum + a * b)
}

#[inline(always)]
fn inverse_rms(x: &[f32], epsilon: f32) -> f32 {
    1.0 / (dot(x, x) / x.len() as f32 + epsilon).sqrt()
}

#[inline(always)]
fn picked<'a>(pick: &Pick<'a, Cpu>, row: usize) -> &'a [f32] {
    let code = usize::from(pick.codes[row]);
    &pick.table.row(code / 3)[code % 3 * pick.tag_stride + pick.offset..]
}

#[inline(always)]
pub fn update(x: &mut [f32], row: usize, update: &Update<'_, Cpu>) {
    let pairs = x.iter_mut().zip(update.values.row(row));
    match &update.gate {
        Some(gate) => pairs.zip(picked(gate, row)).for_each(|((x, value), gate)| *x += gate * value),
        None => pairs.for_each(|(x, value)| *x += value),
    }
}

#[inline(always)]
pub fn norm(out: &mut [f32], x: &[f32], row: usize, norm: &Norm<'_, Cpu>) {
    let factor = inverse_rms(x, norm.epsilon);
    for ((out, x), weight) in out.iter_mut().zip(x).zip(norm.weight.values()) {
        *out = x * factor * weight;
    }
    if let Some(modulation) = &norm.modulation {
        let (shift, scale) = picked(modulation, row).split_at(x.len());
        for ((out, shift), scale) in out.iter_mut().zip(shift).zip(scale) {
            *out = *out * (1.0 + scale) + shift;
        }
    }
}

#[inline(always)]
pub fn norm_heads(qkv: &mut [f32], row: usize, norm: &HeadNorm<'_, HostMatrix>) {
    for (heads, weight) in qkv.chunks_exact_mut(qkv.len() / 3).zip(norm.weights) {
        for head in heads.chunks_exact_mut(weight.values().len()) {
            let factor = inverse_rms(head, norm.epsilon);
            head.iter_mut().zip(weight.values()).for_each(|(x, weight)| *x = *x * factor * weight);
            if let Some(rotation) = norm.rotation {
                let (cos, sin) = rotation.row(row).split_at(rotation.row(row).len() / 2);
                let (us, vs) = head.split_at_mut(cos.len());
                for ((u, v), (cos, sin)) in us.iter_mut().zip(vs).zip(cos.iter().zip(sin)) {
                    (*u, *v) = (*u * cos - *v * sin, *v * cos + *u * sin);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn exp2_is_accurate_over_its_range() {
        for x in (-100_000..100_000).map(|step| step as f32 / 811.0) {
            let error = f64::from(super::exp2(x)) / f64::from(x).exp2() - 1.0;
            assert!(error.abs() < 4e-7, "2^{x} is off by {error}");
        }
        assert!(super::exp2(f32::NEG_INFINITY) < 1e-37 && super::exp2(f32::NAN).is_nan());
    }
}
