//! Sound, on generated files.

use serde_json::json;

use crate::support::{Sandbox, assert_near, float_bytes, has_finding};

fn tone(hertz: f32, at: usize) -> f32 {
    0.5 * (at as f32 * hertz * std::f32::consts::TAU / 32_000.0).sin()
}

/// `extra` are bytes after the 16 that every format chunk has.
fn wav(
    [tag, channels, bits]: [u16; 3],
    rate: u32,
    extra: &[u8],
    size: Option<u32>,
    samples: &[u8],
) -> Vec<u8> {
    let stride = channels * bits / 8;
    let words =
        [tag, channels, rate as u16, (rate >> 16) as u16, 0, 0, stride, bits].map(u16::to_le_bytes).concat();
    let (format_size, size) =
        ((16 + extra.len() as u32).to_le_bytes(), size.unwrap_or(samples.len() as u32).to_le_bytes());
    [
        &b"RIFF\xff\xff\xff\xffWAVEfmt "[..],
        &format_size,
        &words,
        extra,
        b"JUNK\x03\0\0\0odd\0data",
        &size,
        samples,
    ]
    .concat()
}

fn stereo(sample: impl Fn(usize, usize) -> f32) -> Vec<u8> {
    wav([3, 2, 32], 32_000, &[], None, &float_bytes((0..128_000).map(|at| sample(at % 2, at / 2))))
}

fn chord(channel: usize, at: usize) -> f32 {
    tone([440.0, 880.0][channel], at)
}

fn against_chord(candidate: Vec<u8>, code: i32) -> serde_json::Value {
    let sandbox = Sandbox::new();
    sandbox.write("a.wav", stereo(chord));
    sandbox.write("b.wav", candidate);
    sandbox.json(code, "quality a.wav b.wav --ssim ms")
}

#[test]
fn gain_polarity_and_swapped_channels_are_seen() {
    let half = &against_chord(stereo(|channel, at| chord(channel, at) / 2.0), 1)["metrics"];
    assert_near(&half["snr_db"], 6.0206, 1e-4);
    assert_near(&half["rms_ratio"], 0.5, 1e-9);
    assert_near(&half["spectral_cosine"], 1.0, 1e-9);
    let inverted = against_chord(stereo(|channel, at| -chord(channel, at)), 0);
    assert_near(&inverted["metrics"]["snr_db"], -6.0206, 1e-4);
    assert!(has_finding(&inverted, "media-difference", "warning"));
    assert!(
        against_chord(stereo(|channel, at| chord(1 - channel, at)), 1)["metrics"]["spectral_cosine"]
            .as_f64()
            .unwrap()
            < 0.1
    );
    let dropout = against_chord(
        stereo(|channel, at| if channel == 1 && at > 40_000 { 0.0 } else { chord(channel, at) }),
        1,
    );
    assert_eq!(
        (&dropout["diagnosis"]["worst_channel"], &dropout["diagnosis"]["worst_second"]),
        (&json!(1), &json!(1))
    );
}

#[test]
fn other_rates_lengths_and_values_never_pass() {
    let samples = &stereo(chord)[56..];
    against_chord(wav([3, 2, 32], 48_000, &[], None, samples), 1);
    against_chord(wav([3, 2, 32], 32_000, &[], None, &samples[8..]), 1);
    against_chord(wav([3, 2, 32], 32_000, &[], Some(512_000), &samples[8..]), 3);
    assert!(has_finding(
        &against_chord(stereo(|channel, at| if at == 9 { f32::NAN } else { chord(channel, at) }), 1),
        "finite-values",
        "error"
    ));
}

#[test]
fn silence_equals_silence_with_a_flag_and_nothing_else() {
    let sandbox = Sandbox::new();
    sandbox.write("quiet.wav", stereo(|_, _| 0.0));
    sandbox.write("loud.wav", stereo(chord));
    assert!(has_finding(&sandbox.json(0, "quality quiet.wav quiet.wav"), "suspect-media", "warning"));
    for line in ["quality quiet.wav loud.wav", "quality loud.wav quiet.wav"] {
        assert_eq!(sandbox.json(1, line)["metrics"]["spectral_cosine"], 0.0);
    }
    sandbox.json(1, "inspect quiet.wav");
}

#[test]
fn wav_is_read_as_tools_write_it() {
    let (sandbox, levels) = (Sandbox::new(), [-1.0f32, 0.5, 0.25, 0.0]);
    let integers = |bytes: usize| {
        levels
            .iter()
            .flat_map(|level| ((level * 2f32.powi(31)) as i32).to_le_bytes()[4 - bytes..].to_vec())
            .collect::<Vec<_>>()
    };
    sandbox.write("a.wav", wav([3, 1, 32], 8000, &[], None, &float_bytes(levels)));
    let forms = [
        wav([1, 1, 16], 8000, &[], None, &integers(2)),
        wav([1, 1, 24], 8000, &[0, 0], Some(u32::MAX), &integers(3)),
        wav([1, 1, 8], 8000, &[], None, &[0, 192, 160, 128]),
        wav([3, 1, 64], 8000, &[], None, &levels.map(|level| f64::from(level).to_le_bytes()).concat()),
        wav(
            [0xFFFE, 1, 32],
            8000,
            &[&[22, 0, 32, 0, 4, 0, 0, 0, 3][..], &[0; 15]].concat(),
            None,
            &float_bytes(levels),
        ),
    ];
    for form in forms {
        sandbox.write("b.WAV", form);
        assert_eq!(sandbox.json(0, "quality a.wav b.WAV")["identical"], true);
    }
    sandbox.write("over.wav", wav([3, 1, 32], 8000, &[], None, &float_bytes([1.02, 0.0])));
    let overshoot = sandbox.json(0, "inspect over.wav");
    assert_near(&overshoot["sound"]["peak"], 1.02, 1e-6);
    assert!(has_finding(&overshoot, "suspect-media", "warning"));
}

#[test]
fn aac_padding_and_delay_are_reported_and_a_missing_track_fails() {
    let sandbox = Sandbox::new();
    let sweep = (0..165_600).map(|at| tone(200.0 + at as f32 / 100.0, at));
    sandbox.write("a.wav", wav([3, 1, 32], 32_000, &[], None, &float_bytes(sweep)));
    for (name, lag) in [("b.m4a", 0), ("b.aac", 1024)] {
        sandbox.ffmpeg(&format!("-i a.wav -c:a aac -b:a 160k {name}"));
        let diagnosis = &sandbox.json(0, &format!("quality a.wav {name}"))["diagnosis"];
        assert_eq!(diagnosis["lag_samples"], lag);
        // Recent versions of ffmpeg drop an MP4's last block of padding themselves.
        assert!([json!(lag + 288), json!(lag)].contains(&diagnosis["trimmed_samples"]), "{diagnosis}");
    }
    sandbox.ffmpeg("-f lavfi -i testsrc2=size=64x48:duration=1 -i a.wav -t 1 -pix_fmt yuv420p with.mp4");
    sandbox.ffmpeg("-i with.mp4 -an -c copy without.mp4");
    sandbox.run("quality with.mp4 without.mp4").expect(1, "sound: absent");
}

#[test]
fn only_silence_is_taken_for_padding_and_a_stated_length_is_held_to() {
    let sandbox = Sandbox::new();
    sandbox
        .ffmpeg("-f lavfi -i anoisesrc=duration=2:sample_rate=32000:color=brown:seed=1 -rf64 always a.wav");
    for line in ["-b:a 160k a.m4a", "-t 1.9 short.wav", "-af adelay=96 -b:a 160k late.m4a", "a.mp3"] {
        sandbox.ffmpeg(&format!("-i a.wav {line}"));
    }
    for other in ["short.wav", "late.m4a"] {
        sandbox.run(&format!("quality a.m4a {other}")).expect(1, "samples: ");
    }
    for whole in ["a.wav", "a.mp3"] {
        sandbox.json(0, &format!("inspect {whole}"));
        let bytes = sandbox.read(whole);
        sandbox.write(&format!("cut-{whole}"), &bytes[..bytes.len() / 4 * 2]);
        sandbox.run(&format!("inspect cut-{whole}")).expect(3, "cut off");
    }
}

#[test]
fn a_remuxed_track_is_the_same_sound_and_a_moved_one_is_not() {
    let sandbox = Sandbox::new();
    let clip = "-f lavfi -i testsrc2=size=64x48:rate=16:duration=4";
    for filter in ["anull", "adelay=2500", "pan=stereo|c1=c0"] {
        sandbox.ffmpeg(&format!(
            "-y {clip} -f lavfi -i sine=sample_rate=48000 -af {filter} -t 4 -pix_fmt yuv420p a.mp4"
        ));
        for copy in ["b.mkv", "b.ts", "-movflags frag_keyframe+empty_moov b.mp4"] {
            sandbox.ffmpeg(&format!("-y -i a.mp4 -c copy {copy}"));
            sandbox.json(0, &format!("quality a.mp4 {}", copy.rsplit(' ').next().unwrap()));
        }
    }
    sandbox.ffmpeg("-i a.mp4 -itsoffset 0.04 -i a.mp4 -map 0:v -map 1:a -c copy late.mp4");
    sandbox.run("quality a.mp4 late.mp4").expect(1, "sound after the first frame");
    sandbox.ffmpeg("-i a.mp4 -c:v copy -af asetpts=PTS+gte(T\\\\,1)/TB -c:a pcm_s16le gap.mkv");
    sandbox.run("quality gap.mkv gap.mkv").expect(3, "has a gap");
}
