//! What `ffprobe` says of a clip's tracks, and what follows from it.

use serde::Deserialize;

use super::y4m::ratio;
use crate::frame::{Colour, Depth, Format, Matrix};

/// The arguments that print a [`Probe`].
pub const QUESTIONS: [&str; 6] = [
    "-of",
    "json=compact=1",
    "-show_streams",
    "-show_library_versions",
    "-show_entries",
    "format=format_name:packet=stream_index,pts,dts,flags",
];
/// Matroska rounds timestamps to milliseconds, and a copy keeps them so.
const ROUNDING: f64 = 1.1e-3;
const LOSSLESS: [&str; 8] = ["flac", "alac", "wavpack", "tta", "truehd", "mlp", "ape", "tak"];

#[derive(Deserialize)]
pub struct Probe {
    streams: Vec<Stream>,
    #[serde(default)]
    packets: Vec<Packet>,
    format: Container,
    library_versions: Vec<Library>,
}

#[derive(Deserialize)]
struct Container {
    format_name: String,
}

#[derive(Deserialize)]
struct Library {
    name: String,
    major: u32,
}

#[derive(Deserialize)]
struct Packet {
    stream_index: u32,
    pts: Option<i64>,
    dts: Option<i64>,
    flags: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Stream {
    pub index: u32,
    codec_type: String,
    codec_name: String,
    width: usize,
    height: usize,
    pix_fmt: String,
    color_range: String,
    color_space: String,
    avg_frame_rate: String,
    r_frame_rate: String,
    time_base: String,
    nb_frames: String,
    start_time: String,
    duration: String,
    disposition: serde_json::Value,
    side_data_list: Vec<serde_json::Value>,
}

/// How frames come out of the decoder.
#[derive(Clone)]
pub struct Pixels {
    pub format: Format,
    /// ffmpeg's name for it.
    pub name: String,
    /// As a fourth sample of each RGB pixel, or a last plane.
    pub has_alpha: bool,
}

impl Probe {
    /// The track of this kind. Of several, all but one would go unjudged.
    pub fn track(&self, kind: &str) -> Result<Option<&Stream>, String> {
        let is_wanted =
            |stream: &&Stream| stream.codec_type == kind && stream.disposition["attached_pic"] != 1;
        match self.streams.iter().filter(is_wanted).collect::<Vec<_>>()[..] {
            [] => Ok(None),
            [only] => Ok(Some(only)),
            _ => Err(format!(
                "has several {kind} tracks; keep one with `ffmpeg -i FILE -map 0:v:0? -map 0:a:0? -c copy`"
            )),
        }
    }

    /// ffmpeg 5.1 brought `-fps_mode`, and later versions dropped `-vsync`.
    pub fn is_recent(&self) -> bool {
        self.library_versions.iter().any(|library| library.name == "libavformat" && library.major >= 60)
    }

    fn packets(&self, stream: &Stream) -> impl Iterator<Item = &Packet> + Clone {
        self.packets.iter().filter(|packet| packet.stream_index == stream.index)
    }

    /// The average rate, from the timestamps: Matroska only states a nominal one. With it, how far rounding may have moved it.
    pub fn fps(&self, stream: &Stream) -> Option<(f64, f64)> {
        let measured = || {
            // An edit list discards frames.
            let shown = self.packets(stream).filter(|packet| !packet.flags.contains('D'));
            let times =
                |time: fn(&Packet) -> Option<i64>| shown.clone().map(time).collect::<Option<Vec<_>>>();
            let times = times(|packet| packet.pts).or_else(|| times(|packet| packet.dts))?;
            let (tick, steps) = (ratio(&stream.time_base)?, times.len() as f64 - 1.0);
            let span = times.iter().max()?.abs_diff(*times.iter().min()?) as f64 * tick;
            // Where the frames lie on the nominal grid, it undoes the rounding.
            let on_grid = |rate: f64| {
                let slots = (span * rate).round();
                ((span - slots / rate).abs() <= ROUNDING).then_some((rate * (steps / slots), 0.0))
            };
            let nominal =
                [&stream.r_frame_rate, &stream.avg_frame_rate].into_iter().filter_map(|rate| ratio(rate));
            let found =
                nominal.filter_map(on_grid).next().unwrap_or((steps / span, steps / span * ROUNDING / span));
            Some(found).filter(|(rate, _)| rate.is_normal())
        };
        measured().or(ratio(&stream.avg_frame_rate).or(ratio(&stream.r_frame_rate)).map(|rate| (rate, 0.0)))
    }

    /// The fewest frames that must decode for the file to be whole.
    pub fn frames_due(&self, stream: &Stream) -> u64 {
        let (Some(declared), Ok(seconds)) = (stream.declared_frames(), stream.duration.parse::<f64>()) else {
            return 0;
        };
        let stated = ratio(&stream.avg_frame_rate).unwrap_or(0.0);
        // An edit list honestly hides frames, and shortens the duration with them. AVI counts empty frames.
        let plays_all =
            self.format.format_name.starts_with("mov") && (seconds * stated).round() as u64 == declared;
        if plays_all && (self.packets(stream).count() as u64) < declared {
            return declared;
        }
        declared.min((seconds * stated.min(self.fps(stream).unwrap_or_default().0) - 1.5) as u64)
    }

    /// The length of a sound file, where its header states it. Otherwise ffprobe guesses from the bit rate.
    pub fn seconds_due(&self, stream: &Stream) -> f64 {
        let name = self.format.format_name.as_str();
        let is_stated = name == "flac" || name == "mp3" && stream.start() > 0.0;
        stream.duration.parse().ok().filter(|_| is_stated).unwrap_or(0.0)
    }
}

impl Stream {
    pub fn declared_frames(&self) -> Option<u64> {
        self.nb_frames.parse().ok()
    }

    pub fn start(&self) -> f64 {
        self.start_time.parse().unwrap_or(0.0)
    }

    pub fn is_lossy(&self) -> bool {
        !self.codec_name.starts_with("pcm_") && !LOSSLESS.contains(&&*self.codec_name)
    }

    /// `untagged` is the matrix of a track that names none.
    pub fn pixels(&self, untagged: Matrix) -> Result<Pixels, String> {
        let name = self.pix_fmt.as_str();
        let bits = [16, 14, 12, 10, 9].into_iter().find(|bits| {
            ["p", "y", "ya", "rgb", "bgr"].iter().any(|kind| name.contains(&format!("{kind}{bits}")))
        });
        let matrix = match self.color_space.as_str() {
            "bt709" => Matrix::Bt709,
            "bt2020nc" => Matrix::Bt2020,
            "" | "unknown" => untagged,
            _ => Matrix::Bt601,
        };
        let yuv = |subsampling| Colour::Yuv {
            subsampling,
            matrix,
            full_range: self.color_range == "pc" || name.starts_with("yuvj"),
        };
        let has_alpha = ["yuva", "gbrap", "ya", "rgba", "bgra", "argb", "abgr", "pal8"]
            .iter()
            .any(|kind| name.starts_with(kind));
        let is_deep = bits.is_some() || name.contains("48") || name.contains("64") || name.contains("f32");
        let planes = name.replace("yuvj", "yuv").replace("yuva", "yuv");
        let (colour, bits, name) = match planes.get(..7).unwrap_or(&planes) {
            "yuv420p" => (yuv([1, 1]), bits, name),
            "yuv422p" => (yuv([1, 0]), bits, name),
            "yuv444p" => (yuv([0, 0]), bits, name),
            "yuv440p" => (yuv([0, 1]), bits, name),
            "yuv411p" => (yuv([2, 0]), bits, name),
            "gray" | "gray10l" | "gray12l" | "gray16l" => (Colour::Gray, bits, name),
            _ if is_deep => (Colour::Rgb, Some(16), if has_alpha { "rgba64le" } else { "rgb48le" }),
            _ => (Colour::Rgb, None, if has_alpha { "rgba" } else { "rgb24" }),
        };
        let is_turned = |data: &serde_json::Value| {
            data["rotation"].as_i64().is_some_and(|degrees| degrees.rem_euclid(180) == 90)
        };
        let turned = self.side_data_list.iter().any(is_turned);
        let (width, height) = if turned { (self.height, self.width) } else { (self.width, self.height) };
        let format = Format::new(width, height, colour, Depth::Bits(bits.unwrap_or(8)))?;
        Ok(Pixels { format, name: name.replace("be", "le"), has_alpha })
    }
}

impl Pixels {
    pub fn bytes(&self) -> usize {
        let (format, area) = (self.format, self.format.width * self.format.height);
        format.bytes() + if self.has_alpha { area * format.bytes() / format.samples() } else { 0 }
    }

    /// A decoded frame without its alpha, or `None` if that hides anything.
    pub fn opaque(&self, mut bytes: Vec<u8>) -> Option<Vec<u8>> {
        if !self.has_alpha {
            return Some(bytes);
        }
        let (format, peak) = (self.format, (self.format.depth.peak() as u16).to_le_bytes());
        let peak = &peak[..format.bytes() / format.samples()];
        if format.colour == Colour::Rgb {
            let pixels = || bytes.chunks_exact(4 * peak.len());
            let colours = || pixels().flat_map(|pixel| &pixel[..3 * peak.len()]).copied().collect();
            return pixels().all(|pixel| pixel.ends_with(peak)).then(colours);
        }
        bytes.split_off(format.bytes()).chunks_exact(peak.len()).all(|alpha| alpha == peak).then_some(bytes)
    }
}
