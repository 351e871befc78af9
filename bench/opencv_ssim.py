"""The peer for Gaussian SSIM and PSNR: OpenCV's filter in float32, on two .npy clips."""

import sys

import cv2
import numpy as np
from numpy.typing import NDArray

C1, C2 = (0.01 * 255) ** 2, (0.03 * 255) ** 2


def blur(picture: NDArray[np.float32]) -> NDArray[np.float32]:
    blurred: NDArray[np.float32] = cv2.GaussianBlur(picture, (11, 11), 1.5)[5:-5, 5:-5]
    return blurred


def score(first: NDArray[np.uint8], second: NDArray[np.uint8]) -> tuple[float, float]:
    x, y = first.astype(np.float32), second.astype(np.float32)
    mean_x, mean_y = blur(x), blur(y)
    squares, product = mean_x * mean_x + mean_y * mean_y, mean_x * mean_y
    spread, covariance = blur(x * x) + blur(y * y) - squares, blur(x * y) - product
    ssim = (2 * product + C1) * (2 * covariance + C2) / ((squares + C1) * (spread + C2))
    return float(ssim.mean()), cv2.PSNR(first, second)


clips = (np.load(name, mmap_mode="r") for name in sys.argv[1:])
print(np.mean([score(*pair) for pair in zip(*clips, strict=True)], axis=0))
