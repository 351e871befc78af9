//! ffmpeg's SSIM: uniform 8×8 windows at every fourth sample of one plane.

use crate::frame::Sample;

use super::pixel_error;

/// The shortest side of a plane.
pub const SIDE: usize = 8;

/// For each 4×4 block of a band: the sums of x, y, x·y and (x − y)².
type Band = [Vec<f32>; 4];

/// The plane's mean SSIM, and its sum of squared differences.
#[inline(always)]
pub fn score<T: Sample>([a, b]: [&[T]; 2], width: usize, peak: f32) -> (f64, f64) {
    let (blocks, bands) = (width / 4, a.len() / width / 4);
    let (c1, c2) = ((0.01 * peak).powi(2) * 64.0, (0.03 * peak).powi(2) * 64.0 * 63.0);
    // ffmpeg rounds its constants to integers.
    let [c1, c2] = [c1, c2].map(|constant| if peak > 1.0 { constant.round() } else { constant });
    let [mut above, mut below] = [(); 2].map(|()| [(); 4].map(|()| vec![0.0; blocks]));
    let mut columns: Band = [(); 4].map(|()| vec![0.0; width]);
    let (mut losses, mut errors) = (vec![0.0f64; blocks - 1], vec![0.0f64; blocks]);
    let mut squared = pixel_error::sums(&a[4 * bands * width..], &b[4 * bands * width..])[0];

    for (band, (a, b)) in a.chunks_exact(4 * width).zip(b.chunks_exact(4 * width)).enumerate() {
        add_lines(&mut columns, a, b);
        for (sums, columns) in below.iter_mut().zip(&columns) {
            for (sum, four) in sums.iter_mut().zip(columns.as_chunks::<4>().0) {
                *sum = (four[0] + four[1]) + (four[2] + four[3]);
            }
        }
        errors.iter_mut().zip(&below[3]).for_each(|(total, &error)| *total += f64::from(error));
        squared += columns[3][4 * blocks..].iter().copied().map(f64::from).sum::<f64>();
        if band > 0 {
            add_windows(&mut losses, [&above, &below], c1, c2);
        }
        std::mem::swap(&mut above, &mut below);
    }
    (
        1.0 - losses.iter().sum::<f64>() / ((blocks - 1) * (bands - 1)) as f64,
        squared + errors.iter().sum::<f64>(),
    )
}

/// Sums four lines down each column. For 8-bit samples every sum is exact.
#[inline(always)]
fn add_lines<T: Sample>([xs, ys, products, errors]: &mut Band, a: &[T], b: &[T]) {
    let width = xs.len();
    let (ys, products, errors) = (&mut ys[..width], &mut products[..width], &mut errors[..width]);
    let lines = [0, 1, 2, 3].map(|line| (&a[line * width..][..width], &b[line * width..][..width]));
    for at in 0..width {
        let mut sums = [0.0; 4];
        for (a, b) in lines {
            let (x, y): (f32, f32) = (a[at].into(), b[at].into());
            sums = [sums[0] + x, sums[1] + y, sums[2] + x * y, sums[3] + (x - y) * (x - y)];
        }
        [xs[at], ys[at], products[at], errors[at]] = sums;
    }
}

#[inline(always)]
fn add_windows(losses: &mut [f64], [above, below]: [&Band; 2], c1: f32, c2: f32) {
    let count = losses.len();
    let sums = [0, 1, 2, 3].map(|sum| (&above[sum][..=count], &below[sum][..=count]));
    for (at, loss) in losses.iter_mut().enumerate() {
        let window =
            |(above, below): (&[f32], &[f32])| (above[at] + above[at + 1]) + (below[at] + below[at + 1]);
        let (x, y, product, error) = (window(sums[0]), window(sums[1]), window(sums[2]), window(sums[3]));
        let apart = (x - y) * (x - y);
        let (luminance, structure) = (2.0 * x * y + c1, 2.0 * (64.0 * product - x * y) + c2);
        *loss += f64::from(
            1.0 - luminance * structure / ((luminance + apart) * (structure + (64.0 * error - apart))),
        );
    }
}
