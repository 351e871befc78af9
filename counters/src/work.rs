//! Work split by whether it was needed, and the rank that it is credited to.

use std::iter::Sum;
use std::ops::{Add, AddAssign};

use crate::Flops;

/// Executed FLOPs, by what they were good for.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Work {
    /// Needed for the result and credited to this rank.
    pub useful: Flops,
    /// A copy of work that is credited to another rank.
    pub redundant: Flops,
    /// Spent on rows that nothing reads.
    pub padding: Flops,
}

impl Work {
    /// Work that is all useful.
    pub fn useful(flops: Flops) -> Self {
        Self { useful: flops, ..Self::default() }
    }

    /// The same work done `count` times.
    pub fn times(self, count: u64) -> Self {
        let count = Flops::from(count);
        Self { useful: self.useful * count, redundant: self.redundant * count, padding: self.padding * count }
    }
}

impl Add for Work {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            useful: self.useful + other.useful,
            redundant: self.redundant + other.redundant,
            padding: self.padding + other.padding,
        }
    }
}

impl AddAssign for Work {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl Sum for Work {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), Add::add)
    }
}

/// One member of a parallel group.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Rank {
    /// From 0.
    pub index: u64,
    /// Members of the group.
    pub size: u64,
}

impl Rank {
    /// The only member of a group of one.
    pub const ALONE: Self = Self { index: 0, size: 1 };

    /// Every member of a group, in order.
    pub fn all(size: u64) -> impl Iterator<Item = Self> {
        (0..size).map(move |index| Self { index, size })
    }

    /// This rank's part of something that every rank computes. Low ranks take the remainder.
    pub fn share(self, whole: u128) -> u128 {
        let size = u128::from(self.size);
        whole / size + u128::from(u128::from(self.index) < whole % size)
    }
}
