//! From a request to the rows of the packed sequence.

use schemars::JsonSchema;
use serde::Serialize;

use crate::{Invalid, require};

/// The only frame rate of H3.
pub const FPS: u64 = 24;
/// The packed sequence is padded to a multiple of this.
pub const ROW_ALIGNMENT: u64 = 64;
/// The longest sequence accepted; a 15-second clip at 1344×768 has 109,159 rows.
pub const MAX_ROWS: u64 = 1 << 24;

const MAX_SIDE: u64 = 16_384;
const PIXELS_PER_ROW_EDGE: u64 = 32;
/// A picture shown to the text encoder brings a six-token label and two markers.
pub(super) const PICTURE_TOKENS: u64 = 8;

/// The size of a picture or clip, with its frame count rounded up to 17k + 5.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Canvas {
    /// In pixels.
    pub width: u64,
    /// In pixels.
    pub height: u64,
    /// Frames of the output.
    pub frames: u64,
}

impl Canvas {
    /// The canvas of a request, within the limits of the engine.
    pub fn new(width: u64, height: u64, frames: u64) -> Result<Self, Invalid> {
        require!((22..=362).contains(&frames), "H3 makes 22 to 362 frames, not {frames}");
        Self::of_any_length(width, height, frames)
    }

    pub(super) fn of_any_length(width: u64, height: u64, frames: u64) -> Result<Self, Invalid> {
        require!(
            [width, height]
                .iter()
                .all(|side| (1..=MAX_SIDE).contains(side) && side % PIXELS_PER_ROW_EDGE == 0),
            "width and height must be multiples of 32 from 32 to {MAX_SIDE}, not {width}×{height}"
        );
        require!(
            width <= 4 * height && height <= 4 * width,
            "{width}×{height} is beyond an aspect ratio of 4:1"
        );
        require!((1..=362).contains(&frames), "a clip has 1 to 362 frames, not {frames}");
        Ok(Self { width, height, frames: frames.saturating_sub(5).next_multiple_of(17) + 5 })
    }

    /// Target rows as latent frames, lines and columns.
    pub fn grid(self) -> [u64; 3] {
        [(self.frames - 5) / 17 * 5 + 2, self.height / PIXELS_PER_ROW_EDGE, self.width / PIXELS_PER_ROW_EDGE]
    }

    /// Rows in one latent frame.
    pub fn rows_per_frame(self) -> u64 {
        self.grid()[1] * self.grid()[2]
    }

    /// Audio latents a channel: 40 a second, to the nearest.
    pub fn audio_latents(self) -> u64 {
        (5 * self.frames + 1) / 3
    }

    /// The rows of a request with this many prompt tokens and keyframes.
    pub fn rows(self, prompt_tokens: u64, keyframes: u64) -> Rows {
        Rows {
            text: prompt_tokens.saturating_add(keyframes * (self.rows_per_frame() + PICTURE_TOKENS)),
            video: self.grid().iter().product(),
            audio: 2 * self.audio_latents(),
            condition_video: keyframes * self.rows_per_frame(),
            condition_audio: 0,
        }
    }
}

/// Rows of each kind in the packed sequence.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, JsonSchema)]
pub struct Rows {
    /// The text encoder's whole output, vision tokens included.
    pub text: u64,
    /// Target video.
    pub video: u64,
    /// Target audio, both channels.
    pub audio: u64,
    /// Keyframes, reference images and reference videos.
    pub condition_video: u64,
    /// Reference sound.
    pub condition_audio: u64,
}

impl Rows {
    /// Rows without padding.
    pub fn used(self) -> u64 {
        let kinds = [self.text, self.video, self.audio, self.condition_video, self.condition_audio];
        kinds.into_iter().fold(0, u64::saturating_add)
    }

    /// Rows with padding.
    pub fn padded(self) -> u64 {
        self.used().next_multiple_of(ROW_ALIGNMENT)
    }

    /// Both sets of rows together.
    pub fn plus(self, other: Self) -> Self {
        Self {
            text: self.text.saturating_add(other.text),
            video: self.video.saturating_add(other.video),
            audio: self.audio.saturating_add(other.audio),
            condition_video: self.condition_video.saturating_add(other.condition_video),
            condition_audio: self.condition_audio.saturating_add(other.condition_audio),
        }
    }

    /// Refuses an empty prompt and a sequence beyond [`MAX_ROWS`].
    pub fn validate(self) -> Result<(), Invalid> {
        require!(self.text > 0, "a request needs at least one text row");
        require!(self.used() <= MAX_ROWS, "{} rows are beyond the limit of {MAX_ROWS}", self.used());
        Ok(())
    }
}
