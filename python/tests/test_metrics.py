"""The quality metrics against their reference implementations."""

import numpy as np
import pytest
import torch
from pytorch_msssim import ms_ssim
from skimage.metrics import structural_similarity


@pytest.fixture
def clips(tmp_path):
    random = np.random.default_rng(0)
    smooth = np.cumsum(random.normal(size=(2, 171, 203, 3)), axis=2) * 8 + 150
    pair = [
        np.clip(smooth + random.normal(size=smooth.shape) * noise, 0, 255).astype(np.uint8)
        for noise in (0, 9)
    ]
    np.save(tmp_path / "a.npy", pair[0])
    np.save(tmp_path / "b.npy", np.asfortranarray(pair[1]))
    return pair


@pytest.mark.parametrize(
    ("variant", "options"),
    [("uniform", {}), ("gaussian", {"gaussian_weights": True, "use_sample_covariance": False})],
)
def test_ssim_matches_scikit_image(flopgate, clips, variant, options):
    expected = np.mean(
        [structural_similarity(a, b, channel_axis=2, **options) for a, b in zip(*clips, strict=True)]
    )
    assert flopgate(1, f"quality a.npy b.npy --ssim {variant}")["metrics"]["ssim"] == pytest.approx(
        expected, abs=1e-5
    )


def test_ms_ssim_matches_pytorch_msssim(flopgate, clips):
    expected = ms_ssim(*(torch.tensor(clip).permute(0, 3, 1, 2).double() for clip in clips)).item()
    assert flopgate(1, "quality a.npy b.npy --ssim ms")["metrics"]["ssim"] == pytest.approx(
        expected, abs=1e-5
    )


@pytest.mark.parametrize("length", [1500, 32000, 70001])
def test_the_spectral_cosine_matches_torchs_stft(flopgate, tmp_path, length):
    torch.manual_seed(0)
    a = torch.randn(2, length, dtype=torch.float64) * torch.linspace(0, 0.2, length)
    b = a + 0.1 * torch.randn_like(a)
    for name, sound in (("a", a), ("b", b)):
        np.save(tmp_path / f"{name}.npy", sound.numpy()[None])
    cosines = []
    for size in (512, 1024, 2048):
        window = torch.hann_window(size, dtype=torch.float64)
        spectra = [
            torch.stft(sound, size, window=window, return_complex=True).abs().flatten(1) for sound in (a, b)
        ]
        cosines.append(torch.cosine_similarity(*spectra))
    found = flopgate(1, "quality a.npy b.npy --layout sound")["metrics"]["spectral_cosine"]
    assert found == pytest.approx(torch.cat(cosines).mean().item(), abs=1e-12)
