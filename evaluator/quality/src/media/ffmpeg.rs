//! Encoded clips, through the `ffmpeg` program. It only decodes: nothing is scaled, converted or retimed.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;

use flopgate_schemas::{Error, Result};
use serde::Deserialize;
use tempfile::TempDir;

use super::read_ahead::ReadAhead;
use super::y4m::ratio;
use super::{Media, Pending, Sound, Video, wav};
use crate::frame::{Colour, Depth, Format, Frame, Matrix};

/// Playlists and concatenations could make ffmpeg open other files or hosts.
const CONTAINERS: &str = "mov,matroska,avi,mpegts,ogg,flv,nut,ivf,gif,h264,hevc,aac,mp3,flac";
const READ_AHEAD_BYTES: usize = 16 << 20;
const LOG: &str = "errors.log";
const SOUND: &str = "sound.wav";

#[derive(Deserialize)]
struct Probe {
    streams: Vec<Stream>,
    library_versions: Vec<Library>,
}

#[derive(Deserialize)]
struct Library {
    name: String,
    major: u32,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Stream {
    index: u32,
    codec_type: String,
    codec_name: String,
    width: usize,
    height: usize,
    pix_fmt: String,
    color_range: String,
    color_space: String,
    avg_frame_rate: String,
    r_frame_rate: String,
    nb_frames: String,
    duration: String,
    disposition: serde_json::Value,
    side_data_list: Vec<serde_json::Value>,
}

fn command(program: &str, path: &Path) -> Command {
    let mut input = OsString::from("file:");
    input.push(path);
    let mut command = Command::new(program);
    // Two clips are decoded at once, and more threads than cores only slow them down.
    let threads = (rayon::current_num_threads() / 2).clamp(1, 16);
    command.args(["-v", "error", "-threads", &threads.to_string()]);
    command.args(["-protocol_whitelist", "file", "-format_whitelist", CONTAINERS, "-i"]).arg(input);
    command.stdin(Stdio::null());
    command
}

fn unavailable(program: &str, path: &Path, error: &std::io::Error) -> Error {
    let advice = "install ffmpeg with `apt install ffmpeg`, `brew install ffmpeg` or `conda install ffmpeg`. \
        Y4M, PNG, JPEG, WAV, .npy and safetensors do not need it";
    match error.kind() {
        ErrorKind::NotFound => {
            Error::at(path, format!("needs `{program}`, which is not on the PATH; {advice}"))
        }
        _ => Error::at(path, format!("cannot start `{program}`: {error}")),
    }
}

fn damaged(path: &Path, log: &[u8]) -> Error {
    let log = String::from_utf8_lossy(log);
    Error::malformed(
        path,
        format!(
            "is cut off, damaged or not a clip; ffmpeg says: {}",
            log.lines().next().unwrap_or("nothing")
        ),
    )
}

pub fn open(path: &Path) -> Result<Media> {
    let mut probe = command("ffprobe", path);
    let output = probe.args(["-of", "json", "-show_streams", "-show_library_versions"]).output();
    let output = output.map_err(|error| unavailable("ffprobe", path, &error))?;
    let probe: Probe = serde_json::from_slice(&output.stdout).map_err(|_| damaged(path, &output.stderr))?;
    let find = |kind: &str| {
        probe
            .streams
            .iter()
            .find(|stream| stream.codec_type == kind && stream.disposition["attached_pic"] != 1)
    };
    let (pictures, sound) = (find("video"), find("audio"));
    if !output.status.success() || pictures.or(sound).is_none() {
        return Err(damaged(path, &output.stderr));
    }

    let scratch = Arc::new(TempDir::new().map_err(|error| Error::at(&std::env::temp_dir(), error))?);
    let mut ffmpeg = command("ffmpeg", path);
    ffmpeg.args(["-nostdin", "-xerror"]);
    if let Some(stream) = sound {
        ffmpeg
            .args(["-map", &format!("0:{}", stream.index), "-c:a", "pcm_f64le", "-rf64", "auto"])
            .arg(scratch.path().join(SOUND));
    }
    let format =
        pictures.map(|stream| stream.format().map_err(|cause| Error::malformed(path, cause))).transpose()?;
    if let Some((stream, (_, pixel_format))) = pictures.zip(format.as_ref()) {
        // ffmpeg 5.1 brought the new name, and later versions dropped the old one.
        let is_recent =
            probe.library_versions.iter().any(|library| library.name == "libavformat" && library.major >= 60);
        ffmpeg.args([
            "-map",
            &format!("0:{}", stream.index),
            if is_recent { "-fps_mode" } else { "-vsync" },
            "passthrough",
        ]);
        ffmpeg.args([
            "-threads",
            "1",
            "-autoscale",
            "0",
            "-enc_time_base",
            "1/90000",
            "-pix_fmt",
            pixel_format,
            "-f",
            "rawvideo",
            "pipe:1",
        ]);
    }
    let log = File::create(scratch.path().join(LOG)).map_err(|error| Error::at(scratch.path(), error))?;
    let child = ffmpeg
        .stdout(Stdio::piped())
        .stderr(log)
        .spawn()
        .map_err(|error| unavailable("ffmpeg", path, &error))?;
    let mut decoder = Decoder { child, path: path.to_owned(), scratch: scratch.clone() };

    let video = match pictures.zip(format) {
        Some((stream, (format, _))) => Some(decoder.into_video(stream, format)),
        None => decoder.finish().map(|()| None)?,
    };
    let sound = sound.map(|stream| {
        let padded =
            !stream.codec_name.starts_with("pcm_") && !matches!(&*stream.codec_name, "flac" | "alac");
        Box::new(move || Ok(Sound { padded, ..wav::open(&scratch.path().join(SOUND))? })) as _
    });
    Ok(Media { video, sound, could_have_sound: true, ..Media::default() })
}

impl Stream {
    /// The decoded format, with ffmpeg's name for it.
    fn format(&self) -> Result<(Format, String), String> {
        let name = self.pix_fmt.as_str();
        let bits = [16, 14, 12, 10, 9]
            .into_iter()
            .find(|bits| name.contains(&format!("p{bits}")) || name.contains(&format!("y{bits}")));
        let matrix = match self.color_space.as_str() {
            "bt709" => Matrix::Bt709,
            "bt2020nc" => Matrix::Bt2020,
            _ => Matrix::Bt601,
        };
        let yuv = |subsampling| Colour::Yuv {
            subsampling,
            matrix,
            full_range: self.color_range == "pc" || name.starts_with("yuvj"),
        };
        let (colour, bits, name) = match name.replace("yuvj", "yuv").get(..7).unwrap_or(name) {
            _ if name.ends_with("be") || name.contains("48") || name.starts_with("gbr") && bits.is_some() => {
                (Colour::Rgb, Some(16), "rgb48le")
            }
            "yuv420p" => (yuv([1, 1]), bits, name),
            "yuv422p" => (yuv([1, 0]), bits, name),
            "yuv444p" => (yuv([0, 0]), bits, name),
            "gray" | "gray10l" | "gray12l" | "gray16l" => (Colour::Gray, bits, name),
            _ => (Colour::Rgb, None, "rgb24"),
        };
        let is_turned = |data: &serde_json::Value| {
            data["rotation"].as_i64().is_some_and(|degrees| degrees.rem_euclid(180) == 90)
        };
        let turned = self.side_data_list.iter().any(is_turned);
        let (width, height) = if turned { (self.height, self.width) } else { (self.width, self.height) };
        Ok((Format::new(width, height, colour, Depth::Bits(bits.unwrap_or(8)))?, name.into()))
    }
}

struct Decoder {
    child: Child,
    path: PathBuf,
    scratch: Arc<TempDir>,
}

impl Decoder {
    /// ffmpeg exits with 0 on many damaged files, so any message counts as a failure.
    fn finish(&mut self) -> Result<()> {
        let status = self.child.wait().map_err(|error| Error::at(&self.path, error))?;
        let log =
            fs::read(self.scratch.path().join(LOG)).map_err(|error| Error::at(self.scratch.path(), error))?;
        if status.success() && log.is_empty() { Ok(()) } else { Err(damaged(&self.path, &log)) }
    }

    fn into_video(mut self, stream: &Stream, format: Format) -> Video {
        let mut pipe = self.child.stdout.take().expect("the output is piped");
        // Fewer, larger reads are faster; the default size works too.
        #[cfg(target_os = "linux")]
        let _ = rustix::pipe::fcntl_setpipe_size(&pipe, 1 << 20);
        let fps = ratio(&stream.avg_frame_rate).or(ratio(&stream.r_frame_rate));
        let declared_frames: Option<u64> = stream.nb_frames.parse().ok();
        // An edit list honestly hides frames, and shortens the duration with them.
        let playing =
            stream.duration.parse::<f64>().ok().zip(fps).map(|(seconds, fps)| (seconds * fps - 1.5) as u64);
        let due = declared_frames.zip(playing).map_or(0, |(declared, playing)| declared.min(playing));

        let (mut decoded, mut is_over) = (0, false);
        let mut next = move || {
            if std::mem::replace(&mut is_over, true) {
                return Ok(None);
            }
            let mut bytes = Vec::with_capacity(format.bytes());
            (&mut pipe)
                .take(format.bytes() as u64)
                .read_to_end(&mut bytes)
                .map_err(|error| Error::at(&self.path, error))?;
            if bytes.len() == format.bytes() {
                (decoded, is_over) = (decoded + 1, false);
                return Ok(Some(Box::new(move || Ok(Frame::from_bytes(format, bytes.into()))) as Pending));
            }
            self.finish()?;
            match declared_frames {
                _ if !bytes.is_empty() => Err(Error::malformed(&self.path, "its frames change size")),
                Some(declared) if decoded < due => Err(Error::malformed(
                    &self.path,
                    format!("is cut off: it declares {declared} frames and holds {decoded}"),
                )),
                _ => Ok(None),
            }
        };
        // A thread keeps the pipe empty, so that one clip's decoder never waits for the other's.
        let depth = (READ_AHEAD_BYTES / format.bytes()).min(4);
        let frames = Box::new(ReadAhead::new(std::iter::from_fn(move || next().transpose()), depth));
        Video { format, fps, declared_frames, float_range: None, frames }
    }
}

impl Drop for Decoder {
    fn drop(&mut self) {
        // It has usually ended already.
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
